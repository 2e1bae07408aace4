"""How a command ends when it cannot go on: its cause on standard error, and an exit code.

Only what the user or the system can cause is caught. A fault of ours still crashes.
"""

import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from margrave.core.errors import MargraveError, MargraveWarning, SoundnessError
from margrave.core.text import printable

BAD_INPUT = 2
REQUIREMENT_MISSED = 3
BROKEN_CERTIFICATE = 4


@contextmanager
def named_failures() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            # Otherwise a full disk or a closed pipe would show only as Python shuts down.
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt as stop:
        _end("Stopped.", 128 + getattr(stop, "number", signal.SIGINT))
    except SoundnessError as error:
        _end(f"Error: {error}", BROKEN_CERTIFICATE)
    except (MargraveError, OSError, UnicodeEncodeError, MemoryError, RuntimeError) as error:
        if (cause := _cause(error)) is None:
            raise
        _end(f"Error: {cause}", BAD_INPUT)


def _cause(error: Exception) -> str | None:
    """Word the error, or return None if it is a fault of ours."""
    if isinstance(error, MargraveError):
        return str(error)
    if isinstance(error, BrokenPipeError):
        return "The pipe that took the output was closed before all of it was written."
    if isinstance(error, OSError):
        reason = error.strerror or error
        return f"Cannot use {error.filename}: {reason}." if error.filename else f"{reason}."
    if isinstance(error, UnicodeEncodeError):
        # Python keeps the bytes of a name that is not UTF-8 as these surrogates.
        is_name = "\udc80" <= error.object[error.start] <= "\udcff"
        return f"The name {error.object[:300]} is not valid UTF-8. Rename it." if is_name else None
    if not sys.modules.get("torch") and not isinstance(error, MemoryError):
        return None  # Typer ends --help with a RuntimeError, and that must not load torch.
    from margrave.core.devices import is_out_of_memory

    if is_out_of_memory(error) or "Storage size calculation overflowed" in str(error):
        detail = str(error).partition("\n")[0].rstrip(".")
        return f"Out of memory. Use a smaller model, or fewer or smaller inputs. {detail}".strip()
    return None


def _end(message: str, code: int) -> NoReturn:
    _tell(message)
    sys.exit(code)


def _tell(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError):
            print(printable(message, lines=True), file=sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show our own warnings as one line, with no file name and line number."""
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
        if issubclass(category, MargraveWarning):
            _tell(f"Warning: {message}")
        else:
            usual(category(printable(str(message), lines=True)), category, *rest, **options)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """Spell out what the console's encoding lacks, and leave no broken stream to Python's exit."""
    streams = [each for each in (sys.stdout, sys.stderr) if isinstance(each, io.TextIOWrapper)]
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
