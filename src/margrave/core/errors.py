"""The errors that margrave raises on purpose."""

import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from unicodedata import normalize

_NOT_THE_USER = ("margrave.", "contextlib", "torch.utils._contextlib")


class MargraveError(Exception):
    """Base of all our errors. The message names the cause and, where it can, a way forward."""


class InputError(MargraveError, ValueError):
    """An argument, recipe or file that cannot be used."""


class UnboundedError(MargraveError):
    """The refusal to bound a model."""


class SoundnessError(MargraveError):
    """An attack changed an answer inside its certified radius."""


class TrainingError(MargraveError):
    """Training cannot go on. The last checkpoint is intact."""


class MargraveWarning(UserWarning):
    """A setting or result that is allowed but probably not what was meant."""


def warn(message: str) -> None:
    """Issue a MargraveWarning that points to the user's own call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MargraveWarning, stacklevel=level)


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among ``known``, with the nearest spelling."""
    choices = sorted(known)
    hint = suggestion(name, choices)
    return InputError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(choices) or 'none'}.")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest spelling, or nothing if none is near."""
    # Capitals and full-width letters are no reason to miss the name that was meant.
    near = get_close_matches(normalize("NFKC", name).lower(), known, n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
