"""The file from which an interrupted audit goes on."""

import hashlib
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from margrave.auditing.state import Stage, State
from margrave.core.collectives import is_main, on_main
from margrave.core.errors import InputError
from margrave.core.files import check_version, read_tensors, to_json, write_tensors
from margrave.core.tensors import raw_bytes
from margrave.data.split import Split

VERSION = 1
SECONDS_BETWEEN_SAVES = 20.0


def fingerprint(model: nn.Module, split: Split, settings: Iterable[Any]) -> str:
    """Identify an audit by its weights, examples and settings."""
    digest = hashlib.sha256(to_json(list(settings)).encode())
    weights = [each for each in model.state_dict().values() if isinstance(each, Tensor)]
    for tensors in (weights, [split.labels], (inputs for inputs, _ in split.batches(256))):
        for tensor in tensors:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


@dataclass
class Checkpoint:
    """Keeps an audit's state, and its certificate's record once there is one, at ``path``."""

    path: Path
    fingerprint: str
    certificate: dict[str, Any] | None = None
    _saved_at: float = field(default_factory=time.monotonic)

    def load(self) -> State | None:
        """Return the stored state, if there is a file. Only the main process needs to see it."""
        found = on_main(lambda: self._read() if self.path.exists() else (None, None))
        state, self.certificate = found
        return state

    def save(self, state: State, *, now: bool = False) -> None:
        if not is_main() or not (now or time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES):
            return
        tensors = {key: value for key, value in vars(state).items() if key != "stages"}
        counts: dict[str, dict[str, int]] = {}
        for name, stage in state.stages.items():
            counts[name] = {key: value for key, value in vars(stage).items() if type(value) is int}
            for key in vars(stage).keys() - counts[name]:
                tensors[f"{name}/{key}"] = getattr(stage, key)
        header = {
            "version": VERSION,
            "fingerprint": self.fingerprint,
            "stages": counts,
            "certificate": self.certificate,
        }
        write_tensors(self.path, tensors, {"audit": to_json(header)})
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        if is_main():
            self.path.unlink(missing_ok=True)

    def _read(self) -> tuple[State, dict[str, Any] | None]:
        tensors, metadata = read_tensors(self.path)

        def under(folder: str) -> dict[str, Any]:
            paths = {tuple(key.rpartition("/")[::2]): value for key, value in tensors.items()}
            return {key: value for (owner, key), value in paths.items() if owner == folder}

        try:
            header = json.loads(metadata["audit"])
            check_version(header["version"], VERSION, self.path)
            if header["fingerprint"] != self.fingerprint:
                raise InputError(
                    f"{self.path} holds the progress of an audit with other weights, examples, "
                    "threat, effort or seed. Resume with the same ones, or delete the file."
                )
            stages = {name: Stage(**under(name), **n) for name, n in header["stages"].items()}
            return State(**under(""), stages=stages), header["certificate"]
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{self.path} does not hold the progress of an audit.") from error
