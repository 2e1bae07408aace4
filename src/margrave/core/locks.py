"""One writer at a time in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from margrave.core.collectives import on_main
from margrave.core.errors import InputError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make ``folder`` and keep other writers out. The system drops a killed process's lock."""
    lock = FileLock(folder / ".lock", timeout=0)

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is writing to {folder}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
        # What a killed process left half written.
        for leftover in folder.glob(".partial-*"):
            leftover.unlink()

    on_main(acquire)
    try:
        yield
    finally:
        lock.release()
