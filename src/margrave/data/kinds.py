"""Whether a column holds numbers, dates or categories, and which columns hold none of them."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from margrave.core.columns import Kind
from margrave.data.cells import Field
from margrave.data.dates import is_date
from margrave.data.encoding import category_key
from margrave.data.limits import MAX_CATEGORIES, MAX_NAMED_CATEGORIES
from margrave.data.numbers import Cell, is_gap, is_value, text_of

ROWS_TO_JUDGE_A_COLUMN = 20
# Among so few different numbers, a word that repeats is one more level: 1, 2, 3, "4+".
FEW_LEVELS = 12
CODE = re.compile(r"0[0-9]+")


def kind_of(cells: Iterable[Cell]) -> Kind:
    """Judge by most cells, so that a slip in a column of numbers is refused and not absorbed."""
    counts = Counter(cell for cell in cells if not is_gap(cell))
    others = Counter({cell: count for cell, count in counts.items() if not is_value(cell)})
    if not others:
        return "number"
    dates = sum(count for cell, count in others.items() if not _is_code(cell) and is_date(cell))
    if 2 * dates > counts.total():
        return "date"
    are_codes = others.total() > 1 and all(map(_is_code, others))
    are_levels = others.total() > 1 and len(counts) <= FEW_LEVELS < counts.total()
    return (
        "category" if are_codes or are_levels or 2 * others.total() > counts.total() else "number"
    )


def _is_code(cell: Cell) -> bool:
    return bool(CODE.fullmatch(text_of(cell)))


def why_left_out(field: Field, codes: np.ndarray, *, is_named: bool) -> str | None:
    """Say why a column of text cannot be a feature. The user may have ``named`` it a category."""
    count, rows = len(set(map(category_key, field.words))), int(np.isfinite(codes).sum())
    if not is_named and rows >= ROWS_TO_JUDGE_A_COLUMN and 2 * count > rows:
        return f"free text or identifiers, {count:,} different values in {rows:,} rows"
    limit = MAX_NAMED_CATEGORIES if is_named else MAX_CATEGORIES
    return f"{count:,} categories, past the limit of {limit:,}" if count > limit else None
