"""The cells of a table's columns as numbers: values, days, or codes of categories."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from margrave.core.columns import Column, Kind
from margrave.core.errors import InputError
from margrave.data.columns import Table
from margrave.data.dates import YEAR_LAST, days, is_date
from margrave.data.numbers import (
    MARKS,
    Cell,
    Mark,
    currency_of,
    is_gap,
    is_missing,
    is_percentage,
    is_value,
    numbers,
    text_of,
    value,
)

CELLS_AT_ONCE = 2**18
FEWEST_ROWS_AT_ONCE = 16
GAP, UNREADABLE = math.nan, math.inf


@dataclass
class Field:
    """How one column of one file is read. ``words`` numbers the categories as they appear."""

    name: str
    position: int
    kind: Kind
    decimal: Mark = "."
    currency: str | None = None
    day_first: bool | None = None
    percentages: bool = False
    divisor: float = 1
    allows_gaps: bool = True
    words: dict[str, int] = field(default_factory=dict)

    def read(self, cells: Sequence[Cell]) -> np.ndarray:
        """Return a float64 for each cell, which may be GAP or UNREADABLE."""
        distinct = list(dict.fromkeys(cells))
        if self.kind == "number":
            known = self._numbers(distinct)
        else:
            known = {cell: self._date_or_code(cell) for cell in distinct}
        return np.fromiter(map(known.__getitem__, cells), np.float64, len(cells))

    def _numbers(self, cells: list[Cell]) -> dict[Cell, float]:
        cells = [cell for cell in cells if cell != ""]
        known: dict[Cell, float] = {"": self._no_value("")}
        for cell, number in zip(cells, numbers(cells, self.decimal), strict=True):
            if number is None:
                known[cell] = self._no_value(cell)
            else:
                known[cell] = UNREADABLE if self._misfit(cell, number) else number / self.divisor
        return known

    def _misfit(self, cell: Cell, number: float) -> str | None:
        if self.percentages and abs(number) > 1 and not is_percentage(cell):
            return f"{text_of(cell)} stands among percentages. Add its % sign."
        if self.currency and currency_of(cell) not in (None, self.currency):
            return f"{cell!r} stands among amounts in {self.currency}. Convert it."
        return None

    def _date_or_code(self, cell: Cell) -> float:
        if self.kind == "category":
            return (
                GAP if is_missing(cell) else self.words.setdefault(text_of(cell), len(self.words))
            )
        count = days(cell, self.day_first)
        return count if count is not None else self._no_value(cell)

    def _no_value(self, cell: Cell) -> float:
        return GAP if self.allows_gaps and is_gap(cell) else UNREADABLE

    def why_not(self, cell: Cell) -> str:
        text = text_of(cell)[:40]
        if is_gap(cell):
            shown = f" ({text})" if text else ""
            return f"the value is missing{shown}. Fill it in, or remove the row or the column."
        if self.kind == "date":
            if not is_date(cell):
                return f"{text!r} is not a date."
            if self.day_first is None:
                return f"{text!r} may begin with the day or the month. Set data.day_first."
            first = "day" if self.day_first else "month"
            return f"{text!r} does not begin with the {first}, which data.day_first sets."
        if (number := value(cell, self.decimal)) is not None:
            return self._misfit(cell, number) or ""
        if is_value(cell):
            return (
                f"{text!r} does not fit the decimal mark {self.decimal!r}, which data.decimal sets."
            )
        if re.fullmatch(r"0[0-9]+", text):
            return f"{text!r} has a leading zero, as codes do. Remove it, or use data.drop."
        unsigned = re.fullmatch(r"\((.+)\)|(.+)-", text)
        if unsigned and is_value(unsigned[1] or unsigned[2]):
            return f"{text!r} is no plain number. Put the minus sign of a negative one in front."
        if not text.isascii() and is_value(unicodedata.normalize("NFKC", text)):
            return f"{text!r} is not written in plain digits."
        return f"{text!r} is not a finite number."


@dataclass(frozen=True)
class Block:
    """Some rows of a table: their numbers in the file, their cells, and a value for each field."""

    rows: Sequence[int]
    cells: Sequence[list[Cell]]
    values: np.ndarray

    def faults(self, fields: Sequence[Field]) -> Iterator[tuple[int, Field, str]]:
        """Yield the row, the field and the cause of each cell that could not be read."""
        for at, place in np.argwhere(np.isinf(self.values)).tolist():
            each = fields[place]
            yield self.rows[at], each, each.why_not(self.cells[at][each.position])


def blocks(table: Table, fields: Sequence[Field]) -> Iterator[Block]:
    rows, count = table.rows(), max(FEWEST_ROWS_AT_ONCE, CELLS_AT_ONCE // len(table.names))
    while some := list(islice(rows, count)):
        indices, cells = zip(*some, strict=True)
        columns = list(zip(*cells, strict=False))
        values = np.stack([each.read(columns[each.position]) for each in fields], 1)
        yield Block(indices, cells, values)


def fields_of(
    table: Table, kinds: Mapping[int, Kind], known: Mapping[int, Column], *, gaps: bool = True
) -> list[Field]:
    """Settle how the columns at some positions are spelt. ``known`` are the training data's."""
    fields = [Field(table.names[at], at, kind, allows_gaps=gaps) for at, kind in kinds.items()]
    numeric = [each for each in fields if each.kind == "number"]
    signs = {each.position: _first_currency(table, each.position) for each in numeric}
    mark = table.decimal_mark([at for at, sign in signs.items() if not sign])
    percentages = set(table.percentages(list(signs)))
    for each in fields:
        column = known.get(each.position)
        if each.kind == "date":
            each.day_first = _day_first(table, each.position, column)
        elif each.kind == "number":
            sign = signs[each.position]
            each.decimal = _mark_of_amounts(table, each.position, sign, column) if sign else mark
            each.currency = (column and column.currency) or sign
            each.percentages = each.position in percentages
            each.divisor = table.how.option("divide_by") or 1
    return fields


def _first_currency(table: Table, position: int) -> str | None:
    return next(filter(None, map(currency_of, table.sampled(position))), None)


def _mark_of_amounts(table: Table, position: int, sign: str, column: Column | None) -> Mark:
    """Amounts have a mark of their own: $41,588.87 may stand beside 1.200,50 €."""
    if given := table.how.option("decimal"):
        return given
    doubtful = None
    for _, cells in table.rows():
        by_point, by_comma = (value(cells[position], mark) for mark in MARKS)
        if (by_point is None) != (by_comma is None):
            return "," if by_point is None else "."
        doubtful = doubtful or (by_point != by_comma and str(cells[position]))
    if column and column.decimal:
        return column.decimal
    # Money seldom has three decimals, so 1.200 € is taken for 1200.
    mark: Mark = "," if doubtful and "." in doubtful and sign not in "$£" else "."
    if doubtful:
        why = f"{doubtful!r} in {table.names[position]!r} is {value(doubtful, mark):g}"
        table.how.guess(table.sheet.path, "decimal", mark, why, name="decimal_of_amounts")
    return mark


def _day_first(table: Table, position: int, column: Column | None) -> bool | None:
    """Take the order from the first date that allows only one, as 31/01/2024 does."""
    if (given := table.how.option("day_first")) is not None:
        return given
    doubt = None
    for index, cells in table.rows():
        if match := YEAR_LAST.fullmatch(text := text_of(cells[position])):
            by_day, by_month = days(text, True), days(text, False)
            if (by_day is None) != (by_month is None):
                return by_month is None
            doubt = doubt or (by_day != by_month and (index, text, match[2]))
    if column and column.day_first is not None:
        return column.day_first
    if not doubt:
        return None
    index, text, separator = doubt
    if separator == ".":  # Nobody who writes the month first uses points.
        return True
    cause = f"{text!r} may begin with the day or the month. Set data.day_first=true or false."
    raise table.refusal(index, position, cause)


def refuse_text_columns(table: Table, positions: Sequence[int]) -> None:
    """For a model that came without an encoding, every feature must be a number."""
    texts = {}
    for position in positions:
        given = [cell for cell in table.sampled(position) if not is_missing(cell)]
        name = table.names[position]
        if given and (name in table.sheet.categorical or not any(map(is_value, given))):
            texts[name] = given[0]
    if texts:
        shown = ", ".join(f"{name!r} ({text_of(texts[name])[:40]!r})" for name in list(texts)[:10])
        raise InputError(
            f"{table.sheet.path} has columns of text, codes or categories, but the model takes "
            f"only numbers: {shown}. Leave them out with data.drop={list(texts)[:10]}, "
            "or encode them as numbers. If one is the label, name it with data.label."
        )
