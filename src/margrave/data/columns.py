"""The columns and values of a table. Every refusal names its row and column."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from margrave.core.errors import InputError, unknown, warn
from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.headers import header_and_body
from margrave.data.labels import key_of, tidy
from margrave.data.numbers import (
    MARKS,
    Cell,
    Mark,
    is_missing,
    is_percentage,
    is_value,
    numbers,
    text_of,
    value,
)
from margrave.data.options import Reading
from margrave.data.sheets import Row, Sheet, open_sheet
from margrave.data.storage import CHUNK_BYTES


@dataclass(frozen=True)
class Table:
    """``names`` maps the position of each column in use to its name, or without a header to
    its number from 1. The values start at row ``start``, and ``sample`` holds the first ones."""

    sheet: Sheet
    names: dict[int, str]
    has_header: bool
    start: int
    sample: list[Row]
    how: Reading

    def position(self, name: str) -> int | None:
        key = key_of(name)
        named = (at for at, ours in self.names.items() if key_of(ours) == key)
        return next(named, None)

    def find(self, name: str) -> int:
        if (position := self.position(name)) is None:
            known = list(self.names.values())[:100]
            raise unknown(f"column of {self.sheet.path.name}:", name, known)
        return position

    def rows(self) -> Iterator[Row]:
        """Yield the rows of values, each as long as the header."""
        width = max(self.names) + 1
        unused = [position for position in range(width) if position not in self.names]
        previous = 0
        for index, cells in self.sheet.rows():
            first, previous = previous + 1, index
            if index < self.start:
                continue
            if index > first + 1:
                self._refuse_open_quote(index, cells, width)
            cells += [""] * (width - len(cells))
            for position in (*unused, *range(width, len(cells))):
                if cells[position] != "":
                    raise InputError(
                        f"{self.sheet.path}, row {index}: {text_of(cells[position])[:40]!r} stands "
                        f"in column {position + 1}, which has no name. Name the column, or quote "
                        "cells that hold the separator."
                    )
            yield index, cells

    def _refuse_open_quote(self, index: int, cells: list[Cell], width: int) -> None:
        """A quote that is never closed makes one cell of the rows below it."""
        for cell in cells if self.sheet.delimiter else ():
            inner = str(cell).splitlines()[1:]
            counts = {line.count(self.sheet.delimiter or "") for line in inner if line}
            if len(inner) > 1 and width > 1 and counts == {width - 1}:
                raise InputError(
                    f"{self.sheet.path}, row {index - len(inner)}: a quote is left open, and "
                    f"takes in the {len(inner):,} rows below it. Close or remove it."
                )

    def refusal(self, index: int, position: int, cause: str) -> InputError:
        return InputError(
            f"{self.sheet.path}, row {index}, column {self.names[position]!r}: {cause}"
        )

    def decimal_mark(self, positions: Sequence[int]) -> Mark:
        """Take the decimal mark from the first number that can be read in only one way."""
        if given := self.how.option("decimal"):
            return given
        path, earlier = self.sheet.path, self.how.earlier("decimal")
        doubt, in_doubt = None, False
        for index, cells in self.rows():
            text = "".join(cell for cell in cells if isinstance(cell, str))
            if "." not in text and "," not in text:
                continue
            for position in positions:
                cell = cells[position]
                by_point, by_comma = (value(cell, mark) for mark in MARKS)
                if (by_point is None) != (by_comma is None):
                    mark: Mark = "," if by_point is None else "."
                    self.how.guess(path, "decimal", mark, f"row {index} holds {cell}")
                    self._warn_of_doubtful_columns(positions, mark)
                    return mark
                in_doubt |= by_point != by_comma
                # Where commas separate the cells, a point is a decimal point.
                if by_point != by_comma and (self.sheet.delimiter != "," or "," in str(cell)):
                    doubt = doubt or self.refusal(
                        index,
                        position,
                        f"{cell!r} may be {by_point:g} or {by_comma:g}. Say which mark is the "
                        'decimal one, with data.decimal="." or data.decimal=",".',
                    )
        if not in_doubt:
            return "."
        if earlier in MARKS:
            if doubt or earlier != ".":
                note(f'Read {path} as the training data, with data.decimal="{earlier}".')
            self.how.guess(path, "decimal", earlier, "as in the training data")
            return earlier
        if doubt:
            raise doubt
        self.how.guess(path, "decimal", ".", "commas separate the cells")
        return "."

    def _warn_of_doubtful_columns(self, positions: Sequence[int], mark: Mark) -> None:
        """Columns from different sources may differ: 1.200 beside 0.5 can still mean 1200."""
        if self.sheet.delimiter == "," and mark == ".":
            return
        doubtful = {}
        for at in positions:
            cells = (row[at] for _, row in self.sample if at < len(row))
            marked = (cell for cell in cells if isinstance(cell, str) and mark in cell)
            first = next(marked, None)
            if first and all(
                value(cell, ".") and value(cell, ",") for cell in chain([first], marked)
            ):
                doubtful[self.names[at]] = first
        if doubtful:
            cell = next(iter(doubtful.values()))
            warn(
                f"In {self.sheet.path}, {mark!r} is read as the decimal mark of "
                f"{listed(list(doubtful))} too, so {cell} is {value(cell, mark):g}. If it groups "
                "thousands there, remove it; otherwise confirm it with data.decimal."
            )

    def values(self, positions: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the numbers in some columns as float64, a few megabytes of rows at a time."""
        self._refuse_text_columns(positions)
        mark = self.decimal_mark(positions)
        divisor = self.how.option("divide_by") or 1
        percentages = self._percentages(positions)
        values = array("d")
        for index, cells in self.rows():
            row = numbers([cells[position] for position in positions], mark)
            if None in row:
                position = positions[row.index(None)]
                raise self.refusal(index, position, _why_not(cells[position], mark))
            for position in percentages:
                if not is_percentage(cell := cells[position]) and abs(value(cell, mark) or 0) > 1:
                    cause = f"{text_of(cell)} stands among percentages. Add its % sign."
                    raise self.refusal(index, position, cause)
            values.extend(row)  # type: ignore[arg-type]
            if len(values) * values.itemsize >= CHUNK_BYTES:
                yield np.frombuffer(values).reshape(-1, len(positions)) / divisor
                values = array("d")
        if values:
            yield np.frombuffer(values).reshape(-1, len(positions)) / divisor

    def _percentages(self, positions: Sequence[int]) -> list[int]:
        """Return the columns of percentages, and point out where the training data differed."""
        marked = {
            at
            for _, cells in self.sample
            for at, cell in enumerate(cells)
            if isinstance(cell, str) and cell.endswith("%")
        }
        found = [at for at in positions if at in marked]
        names, earlier = [self.names[at] for at in found], self.how.earlier("percentages") or []
        if names and names != earlier:
            note(f"In {self.sheet.path}, 12% is read as 0.12 in {listed(names)}.")
        if bare := [name for name in earlier if self.position(name) in set(positions) - marked]:
            warn(
                f"{self.sheet.path} has no % signs in {listed(bare)}, where the training data had "
                "them. Its numbers are read as they are: 12% must be written as 12% or 0.12."
            )
        if names:
            self.how.log.guesses.setdefault("percentages", names)
        return found

    def _refuse_text_columns(self, positions: Sequence[int]) -> None:
        texts = {}
        for position in positions:
            cells = ((index, row[position]) for index, row in self.sample if position < len(row))
            given = ((index, cell) for index, cell in cells if not is_missing(cell))
            if (first := next(given, None)) and (
                self.names[position] in self.sheet.categorical
                or not any(is_value(cell) for _, cell in chain([first], given))
            ):
                texts[self.names[position]] = first
        if texts:
            shown = ", ".join(
                f"{name!r} (row {index}: {text_of(cell)[:40]!r})"
                for name, (index, cell) in list(texts.items())[:10]
            )
            raise InputError(
                f"{self.sheet.path} has columns of text, codes or categories, in which a radius "
                f"means nothing: {shown}. Leave them out with data.drop={list(texts)[:10]}, "
                "or encode them as numbers. If one is the label, name it with data.label."
            )


def open_table(path: Path, how: Reading, known_names: Sequence[str] = ()) -> Table:
    """Find the header below any title. A row that holds one of ``known_names`` may be it."""
    sheet = open_sheet(path, how)
    sample = sheet.sample()
    if not sample:
        raise InputError(f"{path} is empty.")
    if sheet.names is None:
        header, sample = header_and_body(sheet, sample, known_names, how)
    else:
        header = list(sheet.names)
    if not sample:
        raise InputError(f"{path} has a header, but no rows below it.")
    if header is not None and len(sample) > 1:
        _refuse_second_header(path, *sample[:2])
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
    return Table(sheet, names, header is not None, sample[0][0], sample, how)


def _refuse_second_header(path: Path, row: Row, below: Row) -> None:
    index, cells = row
    above_numbers = [cell for cell, under in zip(cells, below[1], strict=False) if is_value(under)]
    has_words = not all(map(is_missing, above_numbers))
    if len(above_numbers) > 1 and has_words and not any(map(is_value, cells)):
        raise InputError(
            f"{path}, row {index} holds no numbers. If it gives units or more names, remove it."
        )


def _why_not(cell: Cell, mark: Mark) -> str:
    if is_missing(cell):
        shown = f" ({text_of(cell)})" if cell != "" else ""
        return f"the value is missing{shown}. Fill it in, or remove the row or the column."
    text = text_of(cell)[:40]
    if is_value(cell):
        return f"{text!r} does not fit the decimal mark {mark!r}, which data.decimal sets."
    if re.fullmatch(r"0[0-9]+", text):
        return f"{text!r} has a leading zero, as codes do. Remove it, or use data.drop."
    if (unsigned := re.fullmatch(r"\((.+)\)|(.+)-", text)) and is_value(unsigned[1] or unsigned[2]):
        return f"{text!r} is no plain number. Put the minus sign of a negative one in front."
    if not text.isascii() and is_value(unicodedata.normalize("NFKC", text)):
        return f"{text!r} is not written in plain digits."
    return f"{text!r} is not a finite number."
