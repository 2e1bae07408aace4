"""Range checks for the settings of terms."""

import math
from numbers import Real

from margrave.core.errors import InputError


def check_range(term: object, *names: str, most: float = math.inf, zero: bool = True) -> None:
    """Refuse a field that is not a finite number from 0 to ``most``. None passes."""
    for name in names:
        value = getattr(term, name)
        if value is None:
            continue
        finite = isinstance(value, Real) and math.isfinite(value)
        if not (finite and 0 <= value <= most and (zero or value != 0)):
            least = "0 or more" if zero else "above 0"
            allowed = least if most == math.inf else f"{least} and at most {most:g}"
            raise InputError(f"{name} of {type(term).__name__} must be {allowed}, not {value!r}.")
