"""The rows and columns of a table. Every refusal names its row and column."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from margrave.core.errors import InputError, unknown, warn
from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.headers import COLUMNS_JUDGED, header_and_body
from margrave.data.labels import key_of, tidy
from margrave.data.numbers import (
    MARKS,
    Cell,
    Mark,
    is_gap,
    is_value,
    text_of,
    value,
)
from margrave.data.options import Reading
from margrave.data.sheets import Row, Sheet, open_sheet


@dataclass(frozen=True)
class Table:
    """``names`` maps the position of each column in use to its name, or without a header to
    its number from 1. The values start at row ``start``, and ``sample`` holds the first ones.
    With ``faults``, a row with a stray cell is noted there by its number, and not refused."""

    sheet: Sheet
    names: dict[int, str]
    has_header: bool
    start: int
    sample: list[Row]
    how: Reading
    faults: dict[int, str] | None = None

    def position(self, name: str) -> int | None:
        key = key_of(name)
        named = (at for at, ours in self.names.items() if key_of(ours) == key)
        return next(named, None)

    def find(self, name: str) -> int:
        if (position := self.position(name)) is None:
            known = list(self.names.values())[:100]
            raise unknown(f"column of {self.sheet.path.name}:", name, known)
        return position

    def positions(self, names: Sequence[str]) -> list[int]:
        positions = {key_of(name): position for position, name in self.names.items()}
        if missing := [name for name in names if key_of(name) not in positions]:
            raise InputError(f"{self.sheet.path} lacks the columns {listed(missing)}.")
        return [positions[key_of(name)] for name in names]

    def sampled(self, position: int) -> list[Cell]:
        return [cells[position] for _, cells in self.sample if position < len(cells)]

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
                    cause = (
                        f"{text_of(cells[position])[:40]!r} stands in column {position + 1}, which "
                        "has no name. Name the column, or quote cells that hold the separator."
                    )
                    if self.faults is None:
                        raise InputError(f"{self.sheet.path}, row {index}: {cause}")
                    self.faults[index] = cause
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
        outvoted = self._outvoted_mark(positions)
        for index, cells in self.rows() if positions else ():
            for position in positions:
                cell = cells[position]
                if not isinstance(cell, str) or ("." not in cell and "," not in cell):
                    continue
                by_point, by_comma = (value(cell, mark) for mark in MARKS)
                if (by_point is None) != (by_comma is None):
                    mark: Mark = "," if by_point is None else "."
                    if mark == outvoted:
                        continue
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

    def _outvoted_mark(self, positions: Sequence[int]) -> Mark | None:
        """One slip in the first row must not decide how all the others are read."""
        cells = [cell for at in positions[:COLUMNS_JUDGED] for cell in self.sampled(at)]
        points, commas = (sum(value(cell, mark) is not None for cell in cells) for mark in MARKS)
        return None if points == commas else "," if points > commas else "."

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

    def percentages(self, positions: Sequence[int]) -> list[int]:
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


def open_table(source: Path | Sheet, how: Reading, known_names: Sequence[str] = ()) -> Table:
    """Find the header below any title. A row that holds one of ``known_names`` may be it."""
    sheet = source if isinstance(source, Sheet) else open_sheet(source, how)
    path, sample = sheet.path, sheet.sample()
    if not sample:
        raise InputError(f"{path} is empty.")
    if sheet.names is None:
        header, sample = header_and_body(sheet, sample, known_names, how)
    else:
        header = list(sheet.names)
    if not sample:
        raise InputError(f"{path} has a header, but no rows below it.")
    if header is not None and sheet.names is None and len(sample) > 1:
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
    has_words = not all(map(is_gap, above_numbers))
    if len(above_numbers) > 1 and has_words and not any(map(is_value, cells)):
        raise InputError(
            f"{path}, row {index} holds no numbers. If it gives units or more names, remove it."
        )
