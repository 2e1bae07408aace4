"""Checks of the settings that users give in Python, where no recipe schema sees them."""

import math
from collections.abc import Iterable
from numbers import Integral, Real

from margrave.core.errors import InputError, unknown


def check_count(name: str, value: object, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    if value not in (known := list(choices)):
        raise unknown(kind, str(value), known)


def check_range(owner: object, *names: str, most: float = math.inf, zero: bool = True) -> None:
    """Refuse a field that is not a finite number from 0 to ``most``. None passes."""
    for name in names:
        value = getattr(owner, name)
        if value is None:
            continue
        finite = isinstance(value, Real) and math.isfinite(value)
        if not (finite and 0 <= value <= most and (zero or value != 0)):
            least = "0 or more" if zero else "above 0"
            allowed = least if most == math.inf else f"{least} and at most {most:g}"
            raise InputError(f"{name} of {type(owner).__name__} must be {allowed}, not {value!r}.")
