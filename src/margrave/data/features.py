"""Read the feature columns of labelled tables: as a model's own were read, or as they look."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from margrave.core.columns import Column, Kind
from margrave.core.errors import InputError, warn
from margrave.core.text import listed
from margrave.data.cells import Field, blocks, fields_of, refuse_text_columns
from margrave.data.columns import Table
from margrave.data.encoding import Values, category_key
from margrave.data.kinds import kind_of, why_left_out
from margrave.data.limits import MAX_NAMED_CATEGORIES
from margrave.data.numbers import Cell, is_value

# As a share of a column's range.
HARMLESS_ROUNDING = 1e-3
COMMON, NEARLY = 5, 0.8


def known_fields(table: Table, columns: Sequence[Column], positions: Sequence[int]) -> list[Field]:
    known = dict(zip(positions, columns, strict=True))
    return fields_of(table, {at: column.kind for at, column in known.items()}, known)


def plain_fields(table: Table, positions: Sequence[int]) -> list[Field]:
    """Read numbers only, for a model that came without an encoding."""
    refuse_text_columns(table, positions)
    return fields_of(table, dict.fromkeys(positions, "number"), {}, gaps=False)


def read_values(table: Table, fields: Sequence[Field], advice: str = "") -> Values:
    parts = []
    for block in blocks(table, fields):
        for index, field, cause in block.faults(fields):
            raise table.refusal(index, field.position, cause + advice * ("data." not in cause))
        parts.append(block.values)
    return Values(fields, np.concatenate(parts))


def guessed_values(table: Table, positions: Sequence[int]) -> tuple[Values, list[int]]:
    """Read columns as what they seem to hold. Also return those left out as codes of some kind."""
    named = {table.find(name): kind for name, kind in (table.how.option("kinds") or {}).items()}
    if idle := [table.names[at] for at in named if at not in positions]:
        raise InputError(
            f"data.kinds names {listed(idle)}, which is no feature. To make it one, use data.keep."
        )
    named |= {
        at: "category"
        for at in positions
        if at not in named and table.names[at] in table.sheet.categorical
    }
    kinds: dict[int, Kind] = {at: named.get(at) or kind_of(table.sampled(at)) for at in positions}
    fields = fields_of(table, kinds, {})
    values = Values(fields, np.concatenate([block.values for block in blocks(table, fields)]))
    if unread := np.isinf(values.matrix).any(0).nonzero()[0].tolist():
        # The first rows may have been empty, or unlike the rest.
        doubtful = [positions[at] for at in unread if positions[at] not in named]
        kinds |= {at: kind_of(cells) for at, cells in _whole_columns(table, doubtful).items()}
        advice = ' If the column holds categories, set data.kinds.NAME="category".'
        values = read_values(table, fields_of(table, kinds, {}), advice)
    return _without_text(table, values, named)


def _whole_columns(table: Table, positions: Sequence[int]) -> dict[int, list[Cell]]:
    columns: dict[int, list[Cell]] = {at: [] for at in positions}
    for _, cells in table.rows():
        for at, column in columns.items():
            column.append(cells[at])
    return columns


def _without_text(
    table: Table, values: Values, named: Mapping[int, Kind]
) -> tuple[Values, list[int]]:
    kept, codes = [], []
    for at, field in enumerate(values.fields):
        cells, is_named = values.matrix[:, at], field.position in named
        if np.isnan(cells).all():
            warn(f"Left out of {table.sheet.path} as empty: {field.name!r}.")
        elif field.kind == "category" and (why := why_left_out(field, cells, is_named=is_named)):
            advice = f' To use it, set data.kinds.{field.name}="category".'
            can_keep = len(field.words) <= MAX_NAMED_CATEGORIES and field.name.isprintable()
            warn(f"Left out of {table.sheet.path}: {field.name!r} holds {why}.{advice * can_keep}")
            codes += [field.position] * (not any(" " in word for word in field.words))
        else:
            kept.append(at)
            _warn_of_slips(table, field, cells)
    if not kept:
        raise InputError(f"{table.sheet.path} has no column of numbers, dates or categories left.")
    return values.only(kept), codes


def _warn_of_slips(table: Table, field: Field, codes: np.ndarray) -> None:
    """Point out a category that occurs once, and is spelt almost as a common one."""
    counts: Counter[str] = Counter()
    if field.words:
        sizes = np.bincount(codes[~np.isnan(codes)].astype(int)).tolist()
        for word, size in zip(field.words, sizes, strict=True):
            counts[category_key(word)] += size
    common = [word for word, count in counts.items() if count >= COMMON]
    lone = (word for word, count in counts.items() if count == 1 and not is_value(word))
    if slips := [word for word in lone if get_close_matches(word, common, cutoff=NEARLY)]:
        warn(
            f"In {table.sheet.path}, column {field.name!r}, these categories occur once and are "
            f"close to others. Misspelt? {listed(slips)}"
        )


def read_times(table: Table, position: int) -> np.ndarray:
    """Return the numbers or dates by which rows are put in order."""
    kind: Kind = "number" if kind_of(table.sampled(position)) == "number" else "date"
    fields = [replace(each, allows_gaps=False) for each in fields_of(table, {position: kind}, {})]
    return read_values(table, fields, " data.time needs a date or a number.").matrix[:, 0]


def warn_of_rounding(table: Table, values: Values) -> None:
    """Name the columns whose differences float32 blurs, as it does those of timestamps."""
    names = []
    for field, cells in zip(values.fields, values.matrix.T, strict=True):
        span = np.fmax.reduce(cells) - np.fmin.reduce(cells)
        error = np.fmax.reduce(np.abs(cells - cells.astype(np.float32)))
        names += [field.name] * bool(span > 0 and error > HARMLESS_ROUNDING * span)
    if names:
        table.how.warn(
            f"In {table.sheet.path}, the values of {listed(names)} differ only in digits that "
            "float32 rounds, and figures are about the rounded values. Subtract an offset."
        )
