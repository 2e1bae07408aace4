"""Figures as text. A floor is rounded down and a ceiling up, so that what is printed is true."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Literal

Rounding = Literal["down", "nearest", "up"]

# How each accuracy is rounded, by the first words of its name.
ROUNDINGS: dict[str, Rounding] = {
    "clean": "nearest",
    "certified": "down",
    "global_certified": "down",
    "attacked": "up",
    "smoothed_clean": "nearest",
    "smoothed_certified": "down",
    "smoothed_attacked": "up",
}
_MODES = {"down": ROUND_FLOOR, "nearest": ROUND_HALF_EVEN, "up": ROUND_CEILING}


def percent(share: float, rounding: Rounding = "nearest", decimals: int = 2) -> str:
    """Write a share as a percentage: 37/60 is "61.66%" down and "61.67%" up."""
    # Fifteen decimals drop the float's own error, by which 0.29 lies just below 29%.
    hundredths = Decimal(f"{share:.15f}").scaleb(2)
    return f"{hundredths.quantize(Decimal(1).scaleb(-decimals), _MODES[rounding]):f}%"


def interval(ends: tuple[float, float], decimals: int = 1) -> str:
    return f"{percent(ends[0], 'down', decimals)} to {percent(ends[1], 'up', decimals)}"


def significant(value: float, rounding: Rounding = "nearest", digits: int = 4) -> str:
    """Write a radius ("down") or a Lipschitz bound ("up") with ``digits`` significant digits."""
    if math.isfinite(value):
        rounded = float(Context(digits, _MODES[rounding]).create_decimal(repr(float(value))))
        value = rounded if math.isfinite(rounded) else value
    return f"{value:.{digits}g}"


def shortfall(reached: float, required: float, rounding: Rounding) -> tuple[str, str]:
    """Write two shares with as many decimals as it takes to show that the first is smaller."""
    for decimals in range(2, 14):
        pair = percent(reached, rounding, decimals), percent(required, "nearest", decimals)
        if float(pair[0][:-1]) < float(pair[1][:-1]):
            return pair
    return repr(reached), repr(required)
