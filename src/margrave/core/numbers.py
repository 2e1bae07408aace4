"""Numbers as users type them: 0.5, 5e-3, or a fraction such as 36/255."""

import math
from contextlib import suppress

from margrave.core.errors import InputError

ADVICE = "give a finite number, or a fraction such as 36/255"


def parse_number(text: str, name: str = "a number") -> float:
    """Read a finite number or fraction. ``name`` is the flag or key that an error blames."""
    above, slash, below = text.partition("/")
    with suppress(ValueError, ZeroDivisionError):
        parts = float(above), float(below) if slash else 1.0
        if all(map(math.isfinite, (*parts, number := parts[0] / parts[1]))):
            return number
    raise InputError(f"Bad value {text!r} for {name}: {ADVICE}.")


def parse_numbers(text: str, name: str) -> list[float]:
    """Read one or more numbers with commas or spaces between them, in brackets or not."""
    joined = "/".join(part.strip() for part in text.strip().strip("[]()").split("/"))
    return [parse_number(word, name) for word in joined.replace(",", " ").split() or [text]]


def same_value(first: object, second: object) -> bool:
    """Compare two settings, of which either may be a number still in text: "1/2" and 0.5."""
    try:
        return first == second or parse_number(str(first)) == parse_number(str(second))
    except InputError:
        return False
