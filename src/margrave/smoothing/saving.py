"""Keep the counts of unfinished work, so that it can be resumed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from margrave.core.collectives import is_main, on_main
from margrave.core.errors import InputError
from margrave.core.files import check_version, read_tensors, write_tensors
from margrave.core.progress import note
from margrave.smoothing.statistics import Array

VERSION = 1
SECONDS_BETWEEN_SAVES = 30.0


@dataclass(frozen=True)
class Saved:
    """One array in the file ``path``, if there is one. ``subject`` names all that it depends on."""

    path: Path | None
    subject: str

    def read(self, empty: Array) -> Array:
        """Return the saved array, or else ``empty``."""
        path = self.path
        return on_main(lambda: self._read(path, empty)) if path else empty

    def _read(self, path: Path, empty: Array) -> Array:
        if not path.exists():
            return empty
        tensors, about = read_tensors(path)
        stated = about.get("version", "")
        check_version(int(stated) if stated.isdecimal() else None, VERSION, path)
        counts = tensors.get("counts", torch.zeros(0))
        fits = counts.shape == empty.shape and counts.dtype == torch.int32 and counts.min() >= 0
        if about.get("subject") != self.subject or not fits:
            raise InputError(
                f"{path} holds the progress of other work. Run again without --resume."
            )
        note(f"Resuming from {path}.")
        return counts.numpy()

    @contextmanager
    def keeping(self, counts: Array) -> Iterator[Callable[[], None]]:
        """Yield a function that saves ``counts`` when that is due. Leaving the block saves too."""
        last = time.monotonic()

        def save(pause: float = SECONDS_BETWEEN_SAVES) -> None:
            nonlocal last
            if self.path and is_main() and time.monotonic() - last >= pause:
                about = {"version": str(VERSION), "subject": self.subject}
                write_tensors(self.path, {"counts": torch.from_numpy(counts)}, about)
                last = time.monotonic()

        try:
            yield save
        finally:
            save(0)


UNSAVED = Saved(None, "")
