"""The header, columns and values of a table. Every refusal names its row and column."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high, median_low

import torch
from torch import Tensor

from margrave.core.errors import InputError, unknown
from margrave.data.labels import key_of, tidy
from margrave.data.numbers import (
    MARKS,
    Cell,
    Mark,
    is_missing,
    is_number,
    number,
    numbers,
    text_of,
)
from margrave.data.sheets import Row, Sheet, open_sheet

LABEL_NAMES = ("label", "class", "target")


@dataclass(frozen=True)
class Table:
    """``names`` maps the position of each column in use to its name, or without a header to
    its number from 1. The values start at row ``start``, and ``sample`` holds the first ones."""

    sheet: Sheet
    names: dict[int, str]
    has_header: bool
    start: int
    sample: list[Row]

    def find(self, name: str) -> int:
        for position, ours in self.names.items():
            if key_of(ours) == key_of(name):
                return position
        raise unknown(f"column of {self.sheet.path.name}:", name, list(self.names.values())[:100])

    def rows(self) -> Iterator[Row]:
        """Yield the rows of values, each as long as the header."""
        width = max(self.names) + 1
        unused = [position for position in range(width) if position not in self.names]
        for index, cells in self.sheet.rows():
            if index < self.start:
                continue
            cells += [""] * (width - len(cells))
            for position in (*unused, *range(width, len(cells))):
                if cells[position] != "":
                    raise InputError(
                        f"{self.sheet.path}, row {index}: {text_of(cells[position])[:40]!r} stands "
                        f"in column {position + 1}, which has no name. Name the column, or quote "
                        "cells that hold the separator."
                    )
            yield index, cells

    def refusal(self, index: int, position: int, cause: str) -> InputError:
        return InputError(
            f"{self.sheet.path}, row {index}, column {self.names[position]!r}: {cause}"
        )

    def decimal_mark(self, positions: Sequence[int]) -> Mark:
        """Take the decimal mark from the first number that can be read in only one way."""
        doubt = None
        for index, cells in self.rows():
            text = "".join(map(str, cells))
            if "." not in text and "," not in text:
                continue
            for position in positions:
                cell = cells[position]
                by_point, by_comma = (number(cell, mark) for mark in MARKS)
                if (by_point is None) != (by_comma is None):
                    return "," if by_point is None else "."
                # Where commas separate the cells, a point is a decimal point.
                if by_point != by_comma and (self.sheet.delimiter != "," or "," in str(cell)):
                    doubt = doubt or self.refusal(
                        index,
                        position,
                        f"{cell!r} may be {by_point:g} or {by_comma:g}. Say which mark is the "
                        'decimal one, with data.decimal="." or data.decimal=",".',
                    )
        if doubt:
            raise doubt
        return "."

    def values(self, positions: Sequence[int], decimal: Mark | None) -> Tensor:
        """Return the numbers in some columns as float32, one row for each example."""
        self._refuse_text_columns(positions)
        mark = decimal or self.decimal_mark(positions)
        values = array("f")
        for index, cells in self.rows():
            row = numbers([cells[position] for position in positions], mark)
            if None in row:
                position = positions[row.index(None)]
                raise self.refusal(index, position, _why_not(cells[position], mark))
            values.extend(row)  # type: ignore[arg-type]
        return torch.frombuffer(values, dtype=torch.float32).view(-1, len(positions)).clone()

    def _refuse_text_columns(self, positions: Sequence[int]) -> None:
        texts = {}
        for position in positions:
            cells = ((index, row[position]) for index, row in self.sample if position < len(row))
            given = [(index, cell) for index, cell in cells if not is_missing(cell)]
            categorical = self.names[position] in self.sheet.categorical
            if given and (categorical or not any(is_number(cell) for _, cell in given)):
                texts[self.names[position]] = given[0]
        if texts:
            listed = ", ".join(
                f"{name!r} (row {index}: {text_of(cell)[:40]!r})"
                for name, (index, cell) in list(texts.items())[:10]
            )
            raise InputError(
                f"{self.sheet.path} has columns of text, codes or categories, in which a radius "
                f"means nothing: {listed}. Leave them out with data.drop={list(texts)[:10]}, "
                "or encode them as numbers. If one is the label, name it with data.label."
            )


def open_table(path: Path, known_names: Sequence[str] = ()) -> Table:
    """Find the header below any title. A row that holds one of ``known_names`` may be it."""
    sheet = open_sheet(path)
    sample = sheet.sample()
    if not sample:
        raise InputError(f"{path} is empty.")
    if sheet.names is None:
        header, sample = _header_and_body(sample, {*LABEL_NAMES, *map(key_of, known_names)})
    else:
        header = list(sheet.names)
    if not sample:
        raise InputError(f"{path} has a header, but no rows below it.")
    filled = {position for _, cells in sample for position, cell in enumerate(cells) if cell != ""}
    if header is None:
        names = {position: str(position + 1) for position in sorted(filled)}
    else:
        names = {at: name for at, cell in enumerate(header) if (name := tidy(text_of(cell)))}
        if not names:
            raise InputError(f"{path} has no column names.")
        if min(filled) < min(names):  # pandas and R leave the column of row numbers unnamed.
            names = {min(filled): "", **names}
    ((name, count),) = Counter(map(key_of, names.values())).most_common(1)
    if count > 1:
        raise InputError(f"{path} has {count} columns named {name!r}. Give each its own name.")
    return Table(sheet, names, header is not None, sample[0][0], sample)


def _header_and_body(sample: list[Row], names: set[str]) -> tuple[list[Cell] | None, list[Row]]:
    filled = [len(cells) - cells.count("") for _, cells in sample]
    numeric = [sum(map(is_number, cells)) for _, cells in sample]
    words = [sum(not (is_number(c) or is_missing(c)) for c in cells) for _, cells in sample]
    usual_filled, usual_numeric = median_high(filled), median_high(numeric)

    def is_heading(at: int) -> bool:
        cells = sample[at][1]
        texts = [text_of(cell) for cell in cells if cell != ""]
        counts_columns = len(texts) > 3 and texts == list(map(str, range(len(texts))))
        named = any(key_of(text) in names and not is_number(text) for text in texts)
        mostly_text = 2 * numeric[at] < max(1, usual_numeric) and words[at] > median_low(words)
        return mostly_text or named or (counts_columns and at == 0)

    top = next(
        (at for at in range(len(sample)) if filled[at] >= usual_filled and not is_heading(at)),
        len(sample),
    )
    headings = [at for at in range(top) if is_heading(at) and filled[at] >= min(2, usual_filled)]
    if headings:
        at = max(
            headings, key=lambda at: (min(filled[at], usual_filled), not _is_remark(sample[at]))
        )
        return sample[at][1], sample[at + 1 :]
    return None, sample[next((at for at in range(top) if numeric[at]), top) :]


def _is_remark(row: Row) -> bool:
    return text_of(row[1][0]).startswith("# ")


def _why_not(cell: Cell, mark: Mark) -> str:
    if is_missing(cell):
        shown = f" ({text_of(cell)})" if cell != "" else ""
        return f"the value is missing{shown}. Fill it in, or remove the row or the column."
    text = text_of(cell)[:40]
    if is_number(cell):
        return f"{text!r} does not fit the decimal mark {mark!r} of the other numbers."
    if re.fullmatch(r"0[0-9]+", text):
        return f"{text!r} has a leading zero, as codes do. Remove it, or use data.drop."
    return f"{text!r} is not a finite number."
