"""Turn a command's flags into a checked recipe, or into a model with its data and threat."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from margrave.core.collectives import on_main
from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.core.schema import Strict, validated
from margrave.core.threat import Norm, Threat
from margrave.data.split import Data
from margrave.recipes.building import build_data
from margrave.recipes.choosing import choose_recipe
from margrave.recipes.reading import checked_recipe, overridden, parse_override, recipe_values
from margrave.recipes.schema import CertifyTable, JudgementTable, Radius, Recipe
from margrave.runs.folder import RunFolder, default_folder
from margrave.runs.judging import Judge
from margrave.runs.report import report
from margrave.runs.subject import Subject
from margrave.runs.training import run_facts

# The recipe keys that each flag stands for.
_KEYS = {
    "data": ["data.source"],
    "norm": ["threat.norm"],
    "radius": ["threat.radius"],
    "seed": ["train.seed", "data.seed"],
    "limit": ["certify.limit", "audit.limit"],
    "effort": ["certify.effort", "audit.effort"],
}


def overrides_of(sets: list[str] | None, **flags: Any) -> dict[str, Any]:
    given = {
        key: value for flag, value in flags.items() for key in _KEYS[flag] if value is not None
    }
    return given | dict(map(parse_override, sets or []))


def plan_training(name: str | None, overrides: Mapping[str, Any]) -> tuple[str, Recipe, Data]:
    """Return the run's name, its recipe and its data."""
    if name or "data.source" not in overrides:
        recipe = checked_recipe(recipe_values(name or "digits"), overrides)
        return Path(name or "digits").stem, recipe, build_data(recipe)
    of_data = {key: value for key, value in overrides.items() if key.startswith("data.")}
    data = build_data(checked_recipe(recipe_values("digits"), of_data))
    values, reason = choose_recipe(data)
    recipe = checked_recipe(values, overrides)
    note(reason)
    if changed := sorted(overrides.keys() - of_data.keys()):
        note(f"Your flags then set: {', '.join(changed)}.")
    return Path(recipe.data.source).resolve().stem, recipe, data


class ThreatChanges(Strict):
    norm: Norm | None = None
    radius: Radius | None = None


class Request(Strict):
    """The recipe keys that make sense when a trained model is judged."""

    data: dict[str, Any] = Field(default_factory=dict)
    threat: ThreatChanges = ThreatChanges()
    certify: CertifyTable = CertifyTable()
    audit: JudgementTable = JudgementTable()


def read_request(sets: list[str] | None, **flags: Any) -> Request:
    return validated(Request, overridden({}, overrides_of(sets, **flags)))


@contextmanager
def judge_for(
    subject: Subject, request: Request, out: Path | None, *, resume: bool, overwrite: bool
) -> Iterator[Judge]:
    """Yield a judge that holds its folder: ``out``, the model's own run, or a new one."""
    options = dict(request.data)
    data = subject.data(options.pop("source", None), options)
    threat = subject.threat(request.threat.norm, request.threat.radius, data)
    own, model = subject.folder, subject.model_for(data.input_shape)
    if own and (out is None or out.resolve() == own.path.resolve()):
        with own.locked():
            yield Judge(model, data, threat, own)
        return
    name = Path(subject.name.replace(":", "-")).resolve().name.removesuffix(".onnx")
    folder = RunFolder(out or default_folder(name, reuse=resume))
    with folder.locked():
        on_main(lambda: _claim(folder, subject, data, threat, overwrite))
        yield Judge(model, data, threat, folder)


def _claim(
    folder: RunFolder, subject: Subject, data: Data, threat: Threat, overwrite: bool
) -> None:
    """Make ``folder`` hold judgements of this model and no other."""
    fingerprint = subject.fingerprint()
    if folder.exists() and folder.facts().get("fingerprint") == fingerprint:
        return
    if folder.weights.exists() or any(path.exists() for path in folder.checkpoints.paths):
        raise InputError(f"{folder.path} holds another model's training. Choose another --out.")
    if folder.holds_work() and not overwrite:
        raise InputError(
            f"{folder.path} holds results of another model. Choose another --out, or --overwrite."
        )
    folder.start(
        None, run_facts(data, threat) | {"judged": subject.name, "fingerprint": fingerprint}
    )


def with_report(judge: Judge, result: dict[str, Any]) -> dict[str, Any]:
    folder = judge.folder.path
    return result | {"folder": str(folder), "report": str(report(folder, folder / "report.html"))}
