"""The cells of CSV, TSV, xlsx and Parquet files, row by row."""

import csv
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

from margrave.core.errors import InputError, unknown, warn
from margrave.core.extras import require
from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.found import decoded
from margrave.data.limits import (
    MAX_TABLE_BYTES,
    MAX_TABLE_CELLS,
    MAX_TABLE_COLUMNS,
    check_expansion,
)
from margrave.data.numbers import Cell, is_number, is_value, number
from margrave.data.options import Reading
from margrave.data.storage import reading

SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".xlsx", ".xlsm", ".parquet", ".pq"}
DELIMITERS = "\t;|,"
SAMPLED_ROWS = 100
LONGEST_LINE = 2**24
FRAME = Path("DataFrame")
ROWS_OF_A_FRAME_AT_ONCE = 2048
CODE_FENCE = re.compile(r"```[a-z]*\s*")

Row = tuple[int, list[Cell]]


@dataclass(frozen=True)
class Sheet:
    """A grid that can be read many times. Parquet and frames know their names and types."""

    path: Path
    lines: Callable[[], Iterable[Row]]
    delimiter: str | None = None
    names: Sequence[str] | None = None
    categorical: Sequence[str] = ()

    def rows(self) -> Iterator[Row]:
        """Yield the rows that are not empty, each with the number that an editor shows."""
        cells_so_far = 0
        with reading(self.path, "a table"):
            for index, cells in self.lines():
                cells_so_far += len(cells)
                _check_size(len(cells), cells_so_far, self.path)
                if cells.count("") < len(cells):
                    yield index, cells

    def sample(self) -> list[Row]:
        return list(islice(self.rows(), SAMPLED_ROWS))


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def open_sheet(path: Path, how: Reading) -> Sheet:
    with reading(path, "a table"):
        _check_bytes(path.stat().st_size, path)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _workbook(path, how)
        return _parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _text(path, how)


def is_frame(source: object) -> bool:
    """Recognise a pandas DataFrame without importing pandas."""
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def frame_sheet(frame: Any) -> Sheet:
    """Read a DataFrame as a file whose rows count from 1. Its index is no column."""
    _check_size(frame.shape[1], frame.size, FRAME)
    names = list(map(str, frame.columns))

    def lines() -> Iterator[Row]:
        for start in range(0, len(frame), ROWS_OF_A_FRAME_AT_ONCE):
            part = frame.iloc[start : start + ROWS_OF_A_FRAME_AT_ONCE]
            # A gap is NaN and not "", so that a row of gaps keeps its place.
            values = part.astype(object).where(part.notna(), math.nan)
            for index, row in enumerate(values.itertuples(index=False, name=None), start + 1):
                yield index, list(map(_cell, row))

    kinds = zip(names, frame.dtypes, strict=True)
    categorical = [name for name, dtype in kinds if dtype.name == "category"]
    return Sheet(FRAME, lines, names=names, categorical=categorical)


def _check_bytes(size: int, path: Path) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(
            f"{path} holds {size:,} bytes, past the limit of {MAX_TABLE_BYTES:,} for a table. "
            "Save larger data as .npy files."
        )


def _check_size(columns: int, cells: int, path: Path) -> None:
    if columns > MAX_TABLE_COLUMNS or cells > MAX_TABLE_CELLS:
        raise InputError(
            f"{path} is past the limits of {MAX_TABLE_COLUMNS:,} columns and {MAX_TABLE_CELLS:,} "
            "cells for a table. Save larger data as .npy files."
        )


def _text(path: Path, how: Reading) -> Sheet:
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    encoding = decoded(path.read_bytes()).original_encoding or "utf-8"
    if not encoding.startswith("utf"):
        note(f"Read {path} as {encoding}. If its letters look wrong, save it as UTF-8.")
    # Split at the wrong separator, a whole line is one cell, and the default limit is 128 KiB.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))

    def split_at(delimiter: str) -> Sheet:
        return Sheet(path, lambda: _text_lines(path, encoding, delimiter), delimiter)

    if given := how.option("separator"):
        return split_at(given)
    shares = {delimiter: _numeric_share(split_at(delimiter)) for delimiter in DELIMITERS}
    best = max(shares, key=shares.__getitem__)
    if shares[best] < 0:
        best = max("; ", key=lambda delimiter: _numeric_share(split_at(delimiter)))
    elif (how.decimal or how.earlier("decimal")) == "," and _is_one_column(split_at(";")):
        best = ";"
    how.guess(path, "separator", best, "it stands between the cells")
    return split_at(best)


def _text_lines(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    def pieces(file: IO[str]) -> Iterator[str]:
        while line := file.readline(LONGEST_LINE + 1):
            if len(line) > LONGEST_LINE:
                raise InputError(
                    f"{path} has a line past the limit of {LONGEST_LINE:,} characters."
                )
            line = line.lstrip("\ufeff").replace("\0", "")  # Fixed-width exports pad with NUL.
            yield "\n" if CODE_FENCE.fullmatch(line) else line

    with path.open(encoding=encoding, errors="replace", newline="") as file:
        reader = csv.reader(pieces(file), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            yield reader.line_num, list(map(str.strip, cells))


def _is_one_column(sheet: Sheet) -> bool:
    """Tell one column of numbers such as 2,5 from two columns of whole numbers."""
    rows = [cells for _, cells in sheet.sample()]
    if "," not in str(rows[0][0]):
        rows = rows[1:]
    return all(len(cells) == 1 and number(cells[0], ",") is not None for cells in rows)


def _numeric_share(sheet: Sheet) -> float:
    """Return the share of numbers among the first cells; -1 if they do not form columns."""
    rows = [cells[:SAMPLED_ROWS] for _, cells in islice(sheet.lines(), SAMPLED_ROWS) if any(cells)]
    widths = Counter(map(len, reversed(rows))).most_common(1)
    if not widths or widths[0][0] < 2:
        return -1
    filled = [cell for cells in rows for cell in cells if cell != ""]
    return sum(map(is_value, filled)) / len(filled)


def _cell(value: Any) -> Cell:
    if isinstance(value, float | Decimal) or (type(value) is int and abs(value) < 2**53):
        return float(value)
    return "" if value is None else str(value).strip()


def _workbook(path: Path, how: Reading) -> Sheet:
    openpyxl = require("openpyxl", "tables")
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    check_expansion(unpacked, path)
    _check_bytes(unpacked, path)

    def opened() -> Any:
        return closing(openpyxl.load_workbook(path, read_only=True, data_only=True))

    def sheet(title: str) -> Sheet:
        def lines() -> Iterator[Row]:
            with opened() as book:
                book[title].reset_dimensions()  # Some programs store a wrong size.
                for index, values in enumerate(book[title].iter_rows(values_only=True), 1):
                    yield index, list(map(_cell, values))

        return Sheet(path, lines)

    with opened() as book:
        titles = [each.title for each in book.worksheets if each.sheet_state == "visible"]
    if given := how.option("sheet"):
        if given not in titles:
            raise unknown(f"sheet of {path.name}:", given, titles)
        return sheet(given)
    counts = {
        title: sum(is_number(cell) for _, cells in sheet(title).sample() for cell in cells)
        for title in titles
    }
    earlier = how.earlier("sheet")
    chosen = earlier if counts.get(earlier) else max(titles, key=counts.__getitem__)
    if len(titles) > 1:
        how.guess(path, "sheet", chosen, "it holds most numbers")
    if others := [title for title in titles if counts[title] and title != chosen]:
        warn(
            f"{path} has several sheets with numbers. Reading only {chosen!r}, and not "
            f"{listed(others)}. Choose with data.sheet."
        )
    return sheet(chosen)


def _parquet(path: Path) -> Sheet:
    parquet = require("pyarrow.parquet", "tables")
    with parquet.ParquetFile(path) as file:
        schema, about = file.schema_arrow, file.metadata
    _check_size(about.num_columns, about.num_columns * about.num_rows, path)
    check_expansion(about.num_columns * about.num_rows * 8, path)
    groups = map(about.row_group, range(about.num_row_groups))
    check_expansion(sum(group.total_byte_size for group in groups), path)

    def lines() -> Iterator[Row]:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(max(1, 2**16 // about.num_columns), use_threads=False)
            columns = ([column.to_pylist() for column in batch.columns] for batch in batches)
            rows = (row for batch in columns for row in zip(*batch, strict=True))
            for index, values in enumerate(rows, 1):
                yield index, list(map(_cell, values))

    described = (schema.pandas_metadata or {}).get("columns", [])
    categorical = [each["field_name"] for each in described if each["pandas_type"] == "categorical"]
    return Sheet(path, lines, names=schema.names, categorical=categorical)
