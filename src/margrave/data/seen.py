"""Which examples a model has seen, as it travels with a run, a module and an export."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.core.files import check_version, read_tensors, write_tensors
from margrave.data.identity import digest_of, example_keys
from margrave.data.split import Split

VERSION = 1
# A module carries its record as plain bytes, so that it still copies and pickles without us.
ATTRIBUTE = "_margrave_seen"

INCOMPLETE = (
    "Some of this model's training was not recorded, or its weights were changed afterwards, so "
    "examples that trained it may be among those judged. Train it again to be sure."
)


def _no_keys() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class Seen:
    """The keys of examples; see ``example_keys``.

    ``trained`` trained the model or chose its epoch, or did so for a model that it learnt from.
    They were taken at the input shapes ``shapes``, and are all of them if ``complete``.
    ``examples`` is all that the model's own data held, and ``test`` its test examples in order.
    ``drawn`` says that a seed chose those, and not the files.
    """

    trained: Tensor = field(default_factory=_no_keys)
    shapes: tuple[tuple[int, ...], ...] = ()
    complete: bool = True
    examples: Tensor = field(default_factory=_no_keys)
    test: Tensor = field(default_factory=_no_keys)
    drawn: bool = False

    def after(self, earlier: Iterable["Seen"]) -> "Seen":
        """Count what trained the ``earlier`` models as having trained this one."""
        records = [self, *earlier]
        return replace(
            self,
            trained=torch.cat([each.trained for each in records]).unique(),
            shapes=tuple(dict.fromkeys(shape for each in records for shape in each.shapes)),
            complete=all(each.complete for each in records),
        )

    def write(self, path: Path) -> None:
        tensors = self._tensors()
        write_tensors(path, tensors, {"version": str(VERSION), "checksum": _checksum(tensors)})

    @classmethod
    def read(cls, path: Path) -> "Seen":
        tensors, metadata = read_tensors(path)
        stated = metadata.get("version", "")
        check_version(int(stated) if stated.isdecimal() else None, VERSION, path)
        if metadata.get("checksum") != _checksum(tensors):
            raise InputError(f"{path} is damaged: it does not match its checksum.")
        return cls._from_tensors(tensors)

    def attach(self, model: nn.Module) -> None:
        vars(model)[ATTRIBUTE] = safetensors.torch.save(self._tensors())

    def shipped(self) -> dict[str, Any]:
        """Return JSON values with which the owner of the same data finds the test examples.

        They hold no example's key: only two hashes of whole sets, and a bit for each example.
        """
        record = {
            "version": VERSION,
            "test": set_digest(self.test),
            "copies": int(torch.isin(self.test, self.trained).sum()),
            "complete": self.complete,
        }
        if not self.drawn:
            return record
        bits = np.packbits(torch.isin(self.examples.unique(), self.test).numpy())
        marks = base64.b64encode(zlib.compress(bits.tobytes())).decode()
        return record | {"examples": set_digest(self.examples), "marks": marks}

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name).clone() for name in ("trained", "examples", "test")}
        tensors |= {
            name: torch.tensor([int(getattr(self, name))]) for name in ("complete", "drawn")
        }
        return tensors | {f"shape.{at}": torch.tensor(each) for at, each in enumerate(self.shapes)}

    @classmethod
    def _from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Seen":
        shapes = [tuple(tensors[name].tolist()) for name in sorted(tensors) if "shape." in name]
        return cls(
            tensors["trained"],
            tuple(shapes),
            bool(tensors["complete"]),
            tensors["examples"],
            tensors["test"],
            bool(tensors["drawn"]),
        )


def seen_by(model: nn.Module) -> Seen | None:
    """Return the record of a model from ``load`` or ``train``, or of those that it contains."""
    stored = [vars(each).get(ATTRIBUTE) for each in model.modules()]
    records = [Seen._from_tensors(safetensors.torch.load(each)) for each in stored if each]
    return records[0].after(records[1:]) if records else None


def forget(model: nn.Module) -> None:
    vars(model).pop(ATTRIBUTE, None)


def seen_warnings(model: nn.Module, split: Split) -> list[str]:
    """Count the examples of ``split`` that are known to have trained ``model``."""
    seen = seen_by(model)
    count = int(torch.isin(example_keys(split), seen.trained).sum()) if seen else 0
    return [trained_warning(count, len(split))] if count else []


def trained_warning(count: int, total: int) -> str:
    return (
        f"{count:,} of the {total:,} examples trained this model or chose its epoch, so the "
        "figures are higher than new examples would give."
    )


def shipped_record(model: nn.Module) -> dict[str, Any] | None:
    seen = seen_by(model)
    return seen.shipped() if seen and len(seen.examples) else None


def marked_keys(record: Mapping[str, Any], keys: Tensor) -> Tensor | None:
    """Return the test examples among ``keys``, if those are the data of a shipped record."""
    if record.get("examples") != set_digest(keys):
        return None
    distinct = keys.unique()
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(record["marks"]), len(distinct))
    except (KeyError, TypeError, ValueError, zlib.error):
        return None
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=len(distinct))
    marked = keys[torch.isin(keys, distinct[torch.from_numpy(bits).bool()])]
    return marked if set_digest(marked) == record.get("test") else None


def set_digest(keys: Tensor) -> str:
    """Return a hash of examples that ignores their order."""
    return digest_of(keys.sort().values)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    return digest_of(*(tensors[name].flatten().long() for name in sorted(tensors)))
