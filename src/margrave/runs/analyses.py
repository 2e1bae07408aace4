"""analyses.json: what the report shows of ranks and attention, for the case last audited."""

from typing import Any

from torch import nn

from margrave.analysis import attention, low_rank
from margrave.auditing.record import Audit
from margrave.core.errors import InputError
from margrave.core.evaluation import to_model
from margrave.core.files import read_json, write_json
from margrave.data.split import Split
from margrave.runs.folder import RunFolder
from margrave.runs.judgement import Case

VERSION = 2
ANALYSED_EXAMPLES = 8


def store_analyses(
    folder: RunFolder, case: Case, model: nn.Module, examples: Split, found: Audit
) -> None:
    """Analyse a few examples, first those that an attack moved."""
    chosen = (~(found.broken & found.correct)).argsort(stable=True)[:ANALYSED_EXAMPLES]
    inputs, labels = examples.batch(chosen)
    inputs, attacked = to_model(inputs, model), to_model(found.points(chosen), model)
    labels = labels.to(inputs.device)
    analyses = {
        "low_rank": low_rank.analyse(model, examples.input_shape, inputs),
        "attention": attention.analyse(model, inputs, attacked, labels, found.threat),
    }
    if kept := {name: each for name, each in analyses.items() if each}:
        stored = {"version": VERSION, "case": case.case, "analyses": kept}
        write_json(folder.path / "analyses.json", stored)


def read_analyses(folder: RunFolder) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the case, which version 1 did not store, and its analyses."""
    path = folder.path / "analyses.json"
    stored = read_json(path, version=VERSION) if path.exists() else {"analyses": {}}
    if not isinstance(stored.get("analyses"), dict):
        raise InputError(f"{path} is damaged: it has no table of analyses.")
    return stored.get("case"), stored["analyses"]
