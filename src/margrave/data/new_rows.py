"""New rows of a table, read as the training data were. A bad row does not stop the others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from margrave.core.columns import Column
from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.cells import Field, blocks
from margrave.data.columns import Table, open_table
from margrave.data.encoding import Values, encode, features_of, stored_columns, surprises
from margrave.data.features import known_fields, plain_fields
from margrave.data.headers import LABEL_NAMES
from margrave.data.labels import key_of
from margrave.data.numbers import text_of
from margrave.data.options import Reading
from margrave.data.sheets import Sheet
from margrave.data.tables import identifiers_among


@dataclass(frozen=True)
class NewRows:
    """``rows`` are the numbers that an editor shows, and are the keys of the mappings.

    ``faults`` says why a row cannot be read, and ``flags`` how it is unlike the training rows.
    Both are whole once ``chunks`` has been gone through.
    """

    table: Table
    fields: Sequence[Field]
    columns: tuple[Column, ...] | None
    rows: list[int]
    ids: dict[int, str]
    faults: dict[int, str]
    flags: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def width(self) -> int:
        return len(features_of(self.columns) if self.columns else self.fields)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield the features in float64. Those of a bad row mean nothing."""
        for block in blocks(self.table, self.fields):
            for index, each, cause in block.faults(self.fields):
                self.faults.setdefault(index, f"column {each.name!r}: {cause}")
            values = Values(self.fields, np.where(np.isinf(block.values), 0, block.values))
            for at, column, cause in surprises(values, self.columns) if self.columns else ():
                self.flags[block.rows[at]].append(f"{column.name}: {cause}")
            yield encode(values, self.columns, np.float64) if self.columns else values.matrix
        if len(self.faults) == len(self.rows):
            first = self.rows[0]
            raise InputError(f"{self.table.sheet.path}, row {first}, {self.faults[first]}")


def read_new_rows(
    source: Path | Sheet, count: int | None, features: Sequence[str] | None, how: Reading
) -> NewRows:
    """Open a table of new examples for a model that takes ``count`` features."""
    columns = stored_columns(how.guessed)
    if columns:
        features, count = features and [column.name for column in columns], len(columns)
    faults: dict[int, str] = {}
    table = replace(open_table(source, how, features or ()), faults=faults)
    unwanted = {table.find(name) for name in how.option("drop")}
    unwanted |= {table.find(label)} if (label := how.option("label")) else set()
    if features and table.has_header:
        positions = table.positions(features)
        if needed := [table.names[at] for at in positions if at in unwanted]:
            raise InputError(f"The model needs {listed(needed)}, which cannot be left out.")
    else:
        positions = _unnamed_features(table, unwanted, count)
    others = {at: table.names[at] for at in sorted(table.names.keys() - {*positions})}
    id_at = _identifier(table, others)
    if unused := [name for at, name in others.items() if at != id_at]:
        note(f"Columns of {table.sheet.path} that are not used: {listed(unused)}.")
    fields = known_fields(table, columns, positions) if columns else plain_fields(table, positions)
    ids = {index: "" if id_at is None else text_of(cells[id_at]) for index, cells in table.rows()}
    return NewRows(table, fields, columns, list(ids), {} if id_at is None else ids, faults)


def _identifier(table: Table, others: dict[int, str]) -> int | None:
    """Prefer the column that told the training rows apart, and then one with a name."""
    earlier = table.how.guessed.get("identifier")
    if earlier is not None and (at := table.position(earlier)) in others:
        return at
    named = identifiers_among(table, others)
    return min(named, key=lambda at: (not others[at], at), default=None)


def _unnamed_features(table: Table, unwanted: set[int], count: int | None) -> list[int]:
    """Take the columns in order, less those that were no features in the training data."""
    how = table.how
    kept = {at: name for at, name in table.names.items() if at not in unwanted}
    identifiers = identifiers_among(table, kept)
    positions = [at for at in kept if at not in identifiers and key_of(kept[at]) not in LABEL_NAMES]
    # Without a header, numbers name the same columns only in a file laid out as the training data.
    if len(positions) != count and (table.has_header or how.guessed.get("header") is False):
        earlier = [*how.guessed.get("drop", []), *how.guessed.get("unused", [])]
        earlier.append(how.guessed.get("label"))
        spare = {table.position(name) for name in earlier if name is not None}
        label_is_last = table.has_header or earlier[-1] == str(len(table.names) + 1)
        if None not in spare or label_is_last:
            positions = [at for at in positions if at not in spare]
    if not positions or count not in (None, len(positions)):
        raise InputError(
            f"{table.sheet.path} has {len(positions)} columns of features, but the model takes "
            f"{count}. Without names to match them by, the table must hold exactly those, in order."
        )
    return positions
