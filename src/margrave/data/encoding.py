"""From a table's values to a model's features, by rules that are learnt on training rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from margrave.core.columns import Column
from margrave.core.errors import InputError, warn
from margrave.core.progress import note
from margrave.core.settings import naming_damage
from margrave.core.text import listed
from margrave.data.cells import Field
from margrave.data.dates import date_text
from margrave.data.labels import key_of, tidy
from margrave.data.limits import MAX_ENCODED_VALUES
from margrave.data.split import Split

# A value is far outside the training range if it misses it by more than this share of its width.
FAR = 0.5
WHOLE_FLOAT = re.compile(r"(-?[0-9]+)[.,]0+")


@dataclass(frozen=True, eq=False)
class Values:
    """Rows of a table with one float64 for each field: NaN for a gap, a code for a category."""

    fields: Sequence[Field]
    matrix: np.ndarray

    def of(self, columns: Sequence[Column]) -> Iterator[tuple[Column, Field, np.ndarray]]:
        """Yield each column's values. A category is its place in the column, or -1 if unseen."""
        for at, column in enumerate(columns):
            field, values = self.fields[at], self.matrix[:, at]
            if column.kind == "category":
                places = {category_key(name): place for place, name in enumerate(column.categories)}
                lookup = [*(places.get(category_key(word), -1) for word in field.words), np.nan]
                values = np.array(lookup)[np.nan_to_num(values, nan=-1).astype(int)]
            yield column, field, values

    def only(self, places: Sequence[int]) -> "Values":
        if len(places) == len(self.fields):
            return self
        return Values([self.fields[at] for at in places], self.matrix[:, places])


def category_key(word: str) -> str:
    """Letter case and spacing do not count, and pandas writes the code 3 as 3.0 beside a gap."""
    return whole[1] if (whole := WHOLE_FLOAT.fullmatch(word)) else key_of(word)


def learn(values: Values, rows: Any = slice(None)) -> tuple[Column, ...]:
    """Return the encoding that ``rows`` imply. No other row has any effect on it."""
    columns, start = [], 0
    for at, field in enumerate(values.fields):
        cells = values.matrix[rows, at]
        given = np.sort(cells[~np.isnan(cells)])
        column = Column(field.name, (start,), field.kind)
        if field.kind == "category":
            names = _categories(field, given)
            indices = tuple(range(start, start + len(names)))
            column = replace(column, indices=indices, categories=names)
        else:
            given = given if len(given) else np.zeros(1)
            low, fill, high = given[[0, (len(given) - 1) // 2, -1]].tolist()
            whole = bool((given == given.round()).all())
            column = replace(column, low=low, fill=fill, high=high, whole=whole)
            column = replace(column, currency=field.currency, day_first=field.day_first)
            column = replace(column, decimal=field.decimal if field.currency else None)
        if np.isnan(cells).any():
            column = replace(column, gap=start + len(column.indices))
        columns.append(column)
        start += len(column.features)
    return tuple(columns)


def _categories(field: Field, codes: np.ndarray) -> tuple[str, ...]:
    """Name each category by its most common spelling."""
    counts = np.bincount(codes.astype(int), minlength=len(field.words))
    names: dict[str, str] = {}
    for word in sorted(field.words, key=lambda word: (-counts[field.words[word]], word)):
        if counts[field.words[word]]:
            names.setdefault(category_key(word), tidy(word))
    return tuple(names[key] for key in sorted(names))


def features_of(columns: Sequence[Column]) -> tuple[str, ...]:
    return tuple(name for column in columns for name in column.features)


def is_plain(columns: Sequence[Column]) -> bool:
    """Tell whether each column is one feature, which holds its value."""
    return all(column.kind != "category" and column.gap is None for column in columns)


def encode(values: Values, columns: Sequence[Column], dtype: type = np.float32) -> np.ndarray:
    count, width = len(values.matrix), len(features_of(columns))
    if count * width > MAX_ENCODED_VALUES:
        raise InputError(
            f"With a feature for each category, {count:,} rows of {width:,} features are past the "
            f"limit of {MAX_ENCODED_VALUES:,} values. Leave out columns with data.drop."
        )
    inputs: np.ndarray = np.zeros((count, width), dtype)
    for column, _, cells in values.of(columns):
        gaps = np.isnan(cells)
        if column.gap is not None:
            inputs[:, column.gap] = gaps
        if column.kind == "category":
            known = (cells >= 0).nonzero()[0]
            inputs[known, np.array(column.indices, int)[cells[known].astype(int)]] = 1
        else:
            inputs[:, column.indices[0]] = np.where(gaps, column.fill or 0, cells)
    return inputs


def encoded(split: Split, values: Values, columns: tuple[Column, ...]) -> Split:
    """Return ``split`` with these values as its inputs. Without a header it has no names."""
    names = split.features and features_of(columns)
    inputs = torch.from_numpy(encode(values, columns))
    return replace(split, stored=inputs, features=names, columns=columns)


def surprises(values: Values, columns: Sequence[Column]) -> Iterator[tuple[int, Column, str]]:
    """Yield the row and the column of each cell that is unlike all training rows, and why."""
    for at, (column, field, cells) in enumerate(values.of(columns)):
        if column.gap is None:
            taken = "no category" if column.kind == "category" else _shown(column, column.fill or 0)
            for row in np.isnan(cells).nonzero()[0].tolist():
                yield row, column, f"empty, unlike all training rows, and read as {taken}"
        if column.kind == "category":
            words = list(field.words)
            for row in (cells < 0).nonzero()[0].tolist():
                yield row, column, f"unseen category {words[int(values.matrix[row, at])][:40]!r}"
        elif column.low is not None and column.high is not None:
            slack = FAR * (column.high - column.low)
            span = f"{_shown(column, column.low)} to {_shown(column, column.high)}"
            for row in ((cells < column.low - slack) | (cells > column.high + slack)).nonzero()[0]:
                cause = f"{_shown(column, cells[row])} is far outside the training range, {span}"
                yield int(row), column, cause


def _shown(column: Column, number: float) -> str:
    return date_text(number) if column.kind == "date" else f"{number:.8g}"


def announce(columns: Sequence[Column], source: object) -> None:
    """Say what each column was taken for."""
    note(f'Columns of {source} (change one with data.kinds.NAME="number", "date" or "category"):')
    plain = [each.name for each in columns if _described(each) == "numbers"]
    if plain:
        note(f"  {listed(plain, 50)}: numbers")
    for column in columns:
        if (text := _described(column)) != "numbers":
            note(f"  {column.name!r}: {text}")


def _described(column: Column) -> str:
    if column.kind == "category":
        gaps = "" if column.gap is None else "; gaps are marked"
        return f"categories ({listed(column.categories, 5)}){gaps}"
    text = f"amounts in {column.currency}" if column.currency else f"{column.kind}s"
    if column.day_first is not None:
        first = "day" if column.day_first else "month"
        text += f" with the {first} first (data.day_first)"
    if column.gap is not None:
        text += f"; gaps are marked, and filled with {_shown(column, column.fill or 0)}"
    return text


def warn_of_new_cells(values: Values, columns: Sequence[Column], source: object) -> None:
    """Count the rows with a category or a gap for which the model has no feature."""
    rows, names = np.zeros(len(values.matrix), bool), []
    for column, _, cells in values.of(columns):
        new = (np.isnan(cells) & (column.gap is None)) | ((cells < 0) & (column.kind == "category"))
        rows |= new
        names += [column.name] * bool(new.any())
    if names:
        warn(
            f"In {source}, {rows.sum():,} of {len(rows):,} rows have a category or a gap that no "
            f"training row had, in {listed(names)}. They get no category, or the median."
        )


def record_of(columns: Sequence[Column]) -> list[dict[str, Any]]:
    """Return values that JSON and TOML can hold."""
    return [
        {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in asdict(column).items()
            if value is not None
        }
        for column in columns
    ]


def stored_columns(guessed: Mapping[str, Any]) -> tuple[Column, ...] | None:
    """Return the encoding among the guesses that a run or an export remembers, if it has one."""
    if "columns" not in guessed:
        return None
    with naming_damage("The stored encoding of the table's columns"):
        columns = TypeAdapter(tuple[Column, ...]).validate_python(guessed["columns"])
        places = [at for each in columns for at in (*each.indices, each.gap) if at is not None]
        if not places or places != list(range(len(features_of(columns)))):
            raise ValueError("its indices do not count the features")
    return columns
