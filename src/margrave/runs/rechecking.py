"""Compare stored judgements with the model and the data as they are now."""

import hashlib
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from margrave.core.contents import contents, digest
from margrave.core.errors import InputError, MargraveError
from margrave.core.files import to_json
from margrave.core.identity import model_difference, model_identity
from margrave.data.catalogue import CATALOGUE
from margrave.data.identity import examples_identity
from margrave.data.split import Data
from margrave.data.storage import cache_folder
from margrave.recipes.describing import NO_SOURCE
from margrave.runs.folder import RunFolder
from margrave.runs.judgement import Case, ModelSource, Status
from margrave.runs.results import Results
from margrave.runs.subject import Subject, open_subject

Verdict = tuple[Status, str | None]
CURRENT: Verdict = ("current", None)
CHANGES = {
    "weights": "the model's weights have changed",
    "graph": "the model computes another function with the same weights",
}


@dataclass(frozen=True)
class Reading:
    """What a source of data holds now: the identities of its test set and of its deviations."""

    source: str | None
    options: dict[str, Any]
    tests: str
    scale: str

    @classmethod
    def of(cls, data: Data) -> "Reading":
        scale = digest([contents(data.scale)])
        return cls(data.source, dict(data.options or {}), examples_identity(data.test), scale)

    def holds(self, case: Case) -> bool:
        return case.test_identity == self.tests and case.scale_identity in (None, self.scale)


@dataclass
class Rechecker:
    """Compares results with a folder's model and data as they are now. Each is read at most once.

    ``source`` is None for the folder's own run. Without a ``subject``, it is opened if needed.
    """

    folder: RunFolder
    source: ModelSource | None
    subject: Subject | None = None
    _models: dict[tuple[int, ...], str] = field(default_factory=dict)
    _readings: dict[str, Reading | MargraveError] = field(default_factory=dict)

    def identify_model(self, model: nn.Module, shape: tuple[int, ...]) -> str:
        """Return the identity of the model that a command has open."""
        self._models[shape] = model_identity(model, shape)
        return self._models[shape]

    def identify_data(self, data: Data, *, own: bool) -> Reading:
        """Return the identities of the data that a command has open, and do not read it again."""
        reading = self._readings[_key(data.source, data.options or {})] = Reading.of(data)
        if own:
            self._readings[_key(None, {})] = reading
        return reading

    def rechecked(self, results: Results) -> Results:
        """Give every case its present status. Those of version 1 cannot be rechecked."""
        weights = {each.case.case: each.model_identity for each in results.judgements}
        return results.with_cases(
            self._rechecked(case, identity) if (identity := weights[case.case]) else case
            for case in results.cases()
        )

    def model_change(self, case: Case, identity: str) -> str | None:
        """Return "weights" or "graph" if that part differs from the one that ``case`` judged."""
        if (shape := case.input_shape) not in self._models:
            self.identify_model(self._subject().model_for(shape), shape)
        return model_difference(identity, self._models[shape])

    @cached_property
    def model_files(self) -> str | None:
        source = self.source
        return weights_file_identity(
            Path(source.weights or source.name) if source else self.folder.path
        )

    def _rechecked(self, case: Case, identity: str) -> Case:
        changes: dict[str, Any] = {}
        status, reason = self._model_verdict(case, identity)
        if status == "current":
            changes = {"model_source": self.source, "model_files": self.model_files}
            if reading := self._holder(case):
                changes |= {"data": reading.source, "data_options": reading.options}
                if isinstance(own := self._reading(None, {}), Reading):
                    changes["own_data"] = own.tests == case.test_identity
            else:
                status, reason = self._data_verdict(case)
        if status == "not rechecked" and case.status == "outdated":
            return case  # Deleting the file that showed the change does not undo it.
        return case.model_copy(update=changes | {"status": status, "reason": reason})

    def _model_verdict(self, case: Case, identity: str) -> Verdict:
        same_files = self.model_files is not None and self.model_files == case.model_files
        try:
            change = self.model_change(case, identity)
        except MargraveError as error:
            if self.model_files and case.model_files and not same_files:
                return "outdated", "the model's file has changed"
            return "not rechecked", f"the model cannot be opened ({_cause(error)})"
        if change == "graph" and same_files:
            return "not rechecked", "this version of margrave or PyTorch runs the model differently"
        return ("outdated", CHANGES[change]) if change else CURRENT

    def _holder(self, case: Case) -> Reading | None:
        """Find the case's examples: in data that is open, in the run's own, or where they were."""

        def candidates() -> Iterator[Reading | MargraveError]:
            yield from list(self._readings.values())
            yield self._reading(None, {})
            yield self._reading(case.data, case.data_options)

        return next((r for r in candidates() if isinstance(r, Reading) and r.holds(case)), None)

    def _data_verdict(self, case: Case) -> Verdict:
        if case.data == NO_SOURCE:
            return "not rechecked", "the examples were given in Python"
        found = self._reading(case.data, case.data_options)
        if isinstance(found, Reading):
            same_tests = found.tests == case.test_identity
            part = "the deviations that the radius counts in" if same_tests else "the test examples"
            return "outdated", f"{part} have changed"
        if case.data and Path(case.data).is_absolute() and Path(case.data).exists():
            return "outdated", f"the data can no longer be read as it was ({_cause(found)})"
        return "not rechecked", "the data is no longer there; name its new place with --data"

    def _reading(self, source: str | None, options: Mapping[str, Any]) -> Reading | MargraveError:
        """Read ``source`` or, for None, the data that the folder was made with."""
        if (key := _key(source, options)) not in self._readings:
            own = self.folder.facts()["data"]
            if source is None and self.source and own["source"]:
                return self._reading(own["source"], own["options"])
            try:
                name = source or own["source"]
                if name in CATALOGUE and not (cache_folder() / name).exists():
                    raise InputError(f"{name} would have to be downloaded.")
                with _quietly():
                    self._readings[key] = Reading.of(self._subject().data(source, options))
            except MargraveError as error:
                self._readings[key] = error
        return self._readings[key]

    def _subject(self) -> Subject:
        if self.subject is None:
            source = self.source or ModelSource(name=str(self.folder.path.resolve()))
            # A stored name is never imported or downloaded: only files are opened again.
            if not Path(source.name).is_absolute():
                raise InputError(f"{source.name} is opened only by a command that names it.")
            if not Path(source.name).exists():
                raise InputError(f"{source.name} is no longer there.")
            with _quietly():
                self.subject = open_subject(
                    source.name, mean=source.mean, std=source.std, device="cpu"
                )
        return self.subject


def weights_file_identity(path: Path) -> str | None:
    """Hash a file, or a run folder's weights and blueprint. None where there is no such file."""
    run = RunFolder(path)
    try:
        blueprint, path = (run.facts()["model"], run.weights) if run.exists() else (None, path)
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return digest([hashlib.file_digest(file, "sha256").hexdigest(), blueprint])
    except (OSError, InputError):
        return None


def _key(source: str | None, options: Mapping[str, Any]) -> str:
    return to_json([source, sorted(options.items())])


def _cause(error: MargraveError) -> str:
    return str(error).partition("\n")[0].rstrip(".")


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the readers' notes, which would seem to be about the command's own data."""
    with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
