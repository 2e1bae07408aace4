"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

Cell = str | float
Mark = Literal[".", ","]

MARKS: tuple[Mark, Mark] = (".", ",")
MISSING = {"", "-", "–", "—", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"}
# Among numbers or dates, these words mark a gap too. Elsewhere they may be names.
GAP_WORDS = {"none", "unknown", "missing", "n.a.", "nat", ".", "--", "#value!", "#div/0!", "#num!"}
TRUTHS = {"true": 1.0, "false": 0.0}
LARGEST_FLOAT32 = 3.4e38
LONGEST_AMOUNT = 40


def _number(mark: str, other: str) -> re.Pattern[str]:
    # A whole number with a leading zero, such as 01234, is a code.
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{other}'’ \u00a0\u202f\u2009])\d{{3}}(?:(?P=gap)\d{{3}})*"
    digits = rf"(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"(?!0\d+$)[-+−]?(?:{digits})(?:[eE][-+−]?\d+)?", re.ASCII)


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
NOT_PLAIN = {mark: re.compile(rf"[^-+0-9eE;{mark}]|;0[0-9]") for mark in MARKS}
CURRENCY = (
    r"(?:US|AU?|CA?|NZ|HK|S|R|MX)?\$|[€£¥₹₩₽₺₪₫฿₴₦₱]|kr\.?|zł|Kč|Ft|Fr\.|USD|EUR|GBP|JPY|CHF|CAD"
    r"|AUD|NZD|CNY|INR|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|SGD|HKD|KRW|TRY"
)
SAME_CURRENCY = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
AMOUNT = re.compile(
    rf"(?P<sign>[-+−]?)(?:(?P<before>{CURRENCY})\s*(?P<right>.+)|(?P<left>.+?)\s*(?P<after>{CURRENCY}))"
)


def number(cell: Cell, mark: Mark) -> float | None:
    """Return the value of a cell, or None if it is not a finite number."""
    if isinstance(cell, str):
        if not (match := NUMBER[mark].fullmatch(cell)):
            return None
        text = cell.replace(match["gap"], "") if match["gap"] else cell
        cell = float(text.replace(mark, ".").replace("−", "-"))
    return cell if abs(cell) <= LARGEST_FLOAT32 else None


def value(cell: Cell, mark: Mark) -> float | None:
    """Return the value of a feature: a number, a percentage, an amount, or True or False."""
    if isinstance(cell, str):
        if cell.endswith("%"):
            hundredths = number(cell[:-1].rstrip(), mark)
            return None if hundredths is None else hundredths / 100
        if (truth := TRUTHS.get(cell.lower())) is not None:
            return truth
    if (plain := number(cell, mark)) is not None or not (amount := _amount(cell)):
        return plain
    return number(amount[1], mark)


def currency_of(cell: Cell) -> str | None:
    amount = _amount(cell)
    return amount[0] if amount and is_number(amount[1]) else None


def _amount(cell: Cell) -> tuple[str, str] | None:
    """Part an amount into its currency and its number. Accountants write -$5 as ($5) or $(5)."""
    if not isinstance(cell, str) or len(cell) > LONGEST_AMOUNT:
        return None
    if not (match := AMOUNT.fullmatch(_with_minus(cell))):
        return None
    currency, digits = match["before"] or match["after"], match["right"] or match["left"]
    return SAME_CURRENCY.get(currency, currency), match["sign"] + _with_minus(digits)


def _with_minus(text: str) -> str:
    return f"-{text[1:-1].strip()}" if text.startswith("(") and text.endswith(")") else text


def numbers(cells: Sequence[Cell], mark: Mark) -> Sequence[float | None]:
    """Return ``value`` of each cell, several times faster where all are plain text."""
    with suppress(TypeError, ValueError):
        text = ";" + ";".join(cells)  # type: ignore[arg-type]
        if not NOT_PLAIN[mark].search(text):
            values = list(map(float, text[1:].replace(mark, ".").split(";")))
            if len(values) == len(cells) and max(map(abs, values)) <= LARGEST_FLOAT32:
                return values
    return [value(cell, mark) for cell in cells]


def is_number(cell: Cell) -> bool:
    return number(cell, ".") is not None or number(cell, ",") is not None


def is_value(cell: Cell) -> bool:
    return value(cell, ".") is not None or value(cell, ",") is not None


def is_percentage(cell: Cell) -> bool:
    return isinstance(cell, str) and cell.endswith("%") and is_value(cell)


def is_missing(cell: Cell) -> bool:
    return cell.casefold() in MISSING if isinstance(cell, str) else math.isnan(cell)


def is_gap(cell: Cell) -> bool:
    """Tell whether a cell among numbers or dates stands for no value."""
    return is_missing(cell) or (isinstance(cell, str) and cell.casefold() in GAP_WORDS)


def text_of(cell: Cell) -> str:
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")
