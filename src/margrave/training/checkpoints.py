"""The two latest states of an unfinished run."""

import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from margrave.core.errors import InputError
from margrave.core.files import check_version, replacing

VERSION = 1


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    @property
    def paths(self) -> tuple[Path, Path]:
        return self.folder / "checkpoint.pt", self.folder / "checkpoint-previous.pt"

    def save(self, state: dict[str, Any]) -> None:
        latest, previous = self.paths
        # Through memory, because torch.save hides the cause of a failed write.
        content = io.BytesIO()
        torch.save({"version": VERSION, **state}, content)
        with replacing(latest) as scratch:
            scratch.write_bytes(content.getbuffer())
            if latest.exists():
                latest.replace(previous)

    def load(self) -> dict[str, Any] | None:
        stored = [path for path in self.paths if path.exists()]
        if not stored:
            return None
        try:
            with zipfile.ZipFile(stored[0]) as archive:
                # torch.load does not compare checksums.
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            state = dict(torch.load(stored[0], map_location="cpu", weights_only=True))
        except (
            zipfile.BadZipFile,
            pickle.UnpicklingError,
            RuntimeError,
            OSError,
            ValueError,
        ) as error:
            then = f"from {stored[1].name}" if len(stored) > 1 else "from the start"
            raise InputError(
                f"The checkpoint {stored[0]} is damaged. Move it away to resume {then}."
            ) from error
        check_version(state.get("version"), VERSION, stored[0])
        return state

    def remove(self) -> None:
        for path in reversed(self.paths):
            path.unlink(missing_ok=True)
