"""Turn a command's flags into a model to judge, with its data, threat and folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from margrave.cli.planning import overrides_of
from margrave.core.collectives import on_main
from margrave.core.errors import InputError
from margrave.core.schema import Strict, validated
from margrave.core.threat import Norm, Threat
from margrave.data.split import Data
from margrave.recipes.reading import overridden
from margrave.recipes.schema import CertifyTable, JudgementTable, Radius
from margrave.runs.folder import RunFolder, default_folder
from margrave.runs.judging import Judge
from margrave.runs.report import report
from margrave.runs.subject import Subject, open_subject
from margrave.runs.training import run_facts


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


def read_subject(
    model: str, weights: Path | None, mean: str | None, std: str | None, device: str | None
) -> Subject:
    centre, spread = _numbers(mean, "--mean"), _numbers(std, "--std")
    return open_subject(model, weights=weights, mean=centre, std=spread, device=device)


def _numbers(text: str | None, flag: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag} takes numbers with commas between them, not {text!r}.") from None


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
