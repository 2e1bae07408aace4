"""The cells of CSV, TSV, xlsx and Parquet files, row by row."""

import csv
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from margrave.core.errors import InputError, MargraveWarning
from margrave.core.extras import require
from margrave.data.limits import (
    MAX_TABLE_BYTES,
    MAX_TABLE_CELLS,
    MAX_TABLE_COLUMNS,
    check_expansion,
)
from margrave.data.numbers import Cell, is_number
from margrave.data.storage import reading

SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".data", ".xlsx", ".xlsm", ".parquet", ".pq"}
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
DELIMITERS = "\t;|,"
SAMPLED_ROWS = 100
LONGEST_LINE = 2**24

Row = tuple[int, list[Cell]]


@dataclass(frozen=True)
class Sheet:
    """A grid that can be read many times. Only Parquet knows its column names and types."""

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


def open_sheet(path: Path) -> Sheet:
    with reading(path, "a table"):
        _check_bytes(path.stat().st_size, path)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _workbook(path)
        return _parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _text(path)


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


def _text(path: Path) -> Sheet:
    text = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=100).best()
    if text is None:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    encoding = text.encoding

    def split_at(delimiter: str) -> Sheet:
        def lines() -> Iterator[Row]:
            with path.open(encoding=encoding, newline="") as file:
                pieces = iter(lambda: file.readline(LONGEST_LINE).lstrip("\ufeff"), "")
                reader = csv.reader(pieces, delimiter=delimiter, skipinitialspace=True)
                for cells in reader:
                    yield reader.line_num, list(map(str.strip, cells))

        return Sheet(path, lines, delimiter)

    best = max(map(split_at, DELIMITERS), key=_numeric_share)
    return best if _numeric_share(best) >= 0 else max(map(split_at, "; "), key=_numeric_share)


def _numeric_share(sheet: Sheet) -> float:
    """Return the share of numbers among the first cells; -1 if they do not form columns."""
    rows = [cells[:SAMPLED_ROWS] for _, cells in islice(sheet.lines(), SAMPLED_ROWS) if any(cells)]
    widths = Counter(map(len, reversed(rows))).most_common(1)
    if not widths or widths[0][0] < 2:
        return -1
    filled = [cell for cells in rows for cell in cells if cell != ""]
    return sum(map(is_number, filled)) / len(filled)


def _cell(value: Any) -> Cell:
    if isinstance(value, float | Decimal) or (type(value) is int and abs(value) < 2**53):
        return float(value)
    return "" if value is None else str(value).strip()


def _workbook(path: Path) -> Sheet:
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
    counts = {
        title: sum(is_number(cell) for _, cells in sheet(title).sample() for cell in cells)
        for title in titles
    }
    chosen = max(titles, key=counts.__getitem__)
    if sum(count > 0 for count in counts.values()) > 1:
        message = f"{path} has several sheets with numbers. Reading only {chosen!r}."
        warnings.warn(message, MargraveWarning, stacklevel=2)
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
