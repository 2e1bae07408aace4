"""The model that a command judges: a run folder or a foreign model, and what it knows."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from margrave.core.devices import choose_device
from margrave.core.errors import InputError
from margrave.core.registry import checked_options
from margrave.core.tensors import raw_bytes
from margrave.core.threat import Threat
from margrave.data.labels import relabel
from margrave.data.loading import load_data
from margrave.data.split import Data
from margrave.models.foreign.loading import load_foreign
from margrave.runs.folder import RunFolder
from margrave.runs.loading import load


@dataclass(frozen=True)
class Subject:
    """Everything after ``model`` is None where the model's files do not say."""

    name: str
    model: nn.Module
    input_shape: tuple[int, ...] | None
    classes: tuple[str, ...] | None
    own_threat: Threat | None
    features: tuple[str, ...] | None = None
    own_data: Mapping[str, Any] | None = None
    folder: RunFolder | None = None
    reopen: Callable[[tuple[int, ...]], nn.Module] | None = None

    def model_for(self, shape: tuple[int, ...]) -> nn.Module:
        """Return the model, fitted to ``shape`` if its file has another layout or an open size."""
        return self.reopen(shape) if self.reopen and shape != self.input_shape else self.model

    def data(self, source: str | None, options: Mapping[str, Any]) -> Data:
        """Load ``source`` to suit the model or, by default, the data that it was trained on."""
        own = self.own_data or {"source": None, "options": {}}
        if not (source := source or own["source"]):
            raise InputError(f"{self.name} does not know its data. Name the data with --data.")
        options = checked_options(load_data, {**own["options"], **options}, "[data]")
        data = load_data(source, **options, **self._size(source, options))
        if self.folder and self.input_shape != data.input_shape:
            raise InputError(
                f"{self.name} takes inputs of shape {self.input_shape}, "
                f"but {source} holds {data.input_shape}."
            )
        if self.features and data.test.features not in (None, self.features):
            raise InputError(
                f"The columns of {source} differ from the model's, which are, in order: "
                f"{', '.join(self.features)}."
            )
        return self.tested(data)

    def tested(self, data: Data) -> Data:
        """Return loaded data with the test examples that are right for this model."""
        return replace(data, test=relabel(data.test, self.classes)) if self.classes else data

    def _size(self, source: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Fit a folder of image files to the model, unless the user chose a size."""
        has_folders = any(each.is_dir() for each in Path(source).glob("*"))
        wanted = has_folders and "size" not in options and len(self.input_shape or ()) == 3
        return {"size": list(self.input_shape or ())} if wanted else {}

    def threat(
        self, norm: str | None, radius: float | None, data: Data | None = None, box: Any = None
    ) -> Threat:
        """Return the model's own threat with the given changes, or a new one for ``data``."""
        own = self.own_threat
        if radius is None:
            if own is None or norm not in (None, own.norm):
                raise InputError(f"Give --radius: {self.name} has no {norm or 'stored'} threat.")
            return own if box is None else replace(own, box=box)
        like = own or data
        usual_box, scale = (like.box, like.scale) if like else ((0.0, 1.0), None)
        box = usual_box if box is None else box
        return Threat(norm or (own.norm if own else "l2"), radius, box=box, scale=scale)  # type: ignore[arg-type]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            digest.update(raw_bytes(tensor))
        return digest.hexdigest()


def open_subject(
    name: str,
    *,
    weights: Path | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | None = None,
) -> Subject:
    where, folder = choose_device(device), RunFolder(Path(name))
    if not folder.exists():
        opened = partial(load_foreign, name, weights=weights, mean=mean, std=std)
        foreign = opened()
        about = foreign.about
        subject = Subject(
            name,
            foreign.model.to(where),
            about.input_shape,
            about.classes,
            about.threat,
            about.features,
        )
        if not folder.path.is_file():
            return subject
        return replace(subject, reopen=lambda shape: opened(input_shape=shape).model.to(where))
    if weights or mean or std:
        raise InputError("--weights, --mean and --std are for foreign models; a run holds its own.")
    facts = folder.facts()
    return Subject(
        name,
        load(folder.path).to(where),
        tuple(facts["input_shape"]),
        tuple(facts["classes"]),
        Threat.from_record(facts["threat"]),
        tuple(facts.get("features") or ()) or None,
        facts["data"],
        folder,
    )
