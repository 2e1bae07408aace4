"""Tables as data: which column is the label, and which are features."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from margrave.core.errors import InputError, MargraveWarning
from margrave.data.columns import LABEL_NAMES, Table, open_table
from margrave.data.found import SPLIT_NAMES, Found, visible
from margrave.data.labels import classes_named, key_of, numbers_of
from margrave.data.numbers import MARKS, Mark, is_missing, number, text_of
from margrave.data.sheets import is_table
from margrave.data.split import Split

IDENTIFIER = re.compile(
    r"(?i:|#|id|idx|index|row|no\.|nr\.?|uuid|unnamed: \d+|__index_level_\d+__|id[\W_].*"
    r"|.*[\W_](id|uuid|nr\.?|no\.)|(row|serial|record|case|sample|patient|customer|account)"
    r"([\W_]?code)?[\W_]?(id|no|number)|(zip|post(al)?)[\W_]?code)|.*[a-z](Id|ID)"
)
ROWS_TO_JUDGE_A_COLUMN = 20


def split_tables(folder: Path) -> dict[str, Path]:
    """Return the tables named train, test and so on in a folder."""
    paths = [path for path in visible(folder) if is_table(path) and path.suffix != ".txt"]
    return {SPLIT_NAMES[key]: path for path in paths if (key := path.stem.lower()) in SPLIT_NAMES}


def read_tables(
    paths: Mapping[str, Path], *, label: str | None, drop: Sequence[str], decimal: Mark | None
) -> Found:
    """Read one table for each split. The training table decides the columns and classes."""
    tables = {name: open_table(path, [label] if label else []) for name, path in paths.items()}
    first_name = "train" if "train" in tables else next(iter(tables))
    first = tables[first_name]
    label_at, features_at = _roles(first, label, drop)
    features = [first.names[position] for position in features_at]
    texts = {
        name: _labels(table, table.find(first.names[label_at])) for name, table in tables.items()
    }
    classes = classes_named(texts[first_name], first.sheet.path)
    splits = {
        name: Split(
            table.values(_positions(table, features), decimal),
            numbers_of(texts[name], classes, paths[name]),
            features=tuple(features) if first.has_header else None,
        )
        for name, table in tables.items()
    }
    _warn_of_counters(splits[first_name].stored, features, first.sheet.path)
    return Found(splits, classes=classes, box=None)


def read_new_rows(
    path: Path, count: int | None, features: Sequence[str] | None, decimal: Mark | None
) -> tuple[list[int], Tensor]:
    """Return the row numbers and values of new examples with ``count`` features."""
    table = open_table(path, features or ())
    if features and table.has_header:
        positions = _positions(table, features)
    else:
        positions = [
            position
            for position, name in table.names.items()
            if not IDENTIFIER.fullmatch(name) and key_of(name) not in LABEL_NAMES
        ]
        if not positions or count not in (None, len(positions)):
            raise InputError(
                f"{path} has {len(positions)} columns of features, but the model takes {count}. "
                "Without names to match them by, the table must hold exactly those, in order."
            )
    values = table.values(positions, decimal)
    return [index for index, _ in table.rows()], values


def _positions(table: Table, names: Sequence[str]) -> list[int]:
    positions = {key_of(name): position for position, name in table.names.items()}
    if missing := [name for name in names if key_of(name) not in positions]:
        raise InputError(
            f"{table.sheet.path} lacks the columns {', '.join(map(repr, missing[:10]))}."
        )
    return [positions[key_of(name)] for name in names]


def _roles(table: Table, label: str | None, drop: Sequence[str]) -> tuple[int, list[int]]:
    path = table.sheet.path
    dropped = {table.find(name) for name in drop}
    kept = {at: name for at, name in table.names.items() if at not in dropped}
    if empty := _empty_columns(table, kept):
        _warn(f"Left out of {path} as empty: {', '.join(kept.pop(at) for at in empty)}.")
    identifiers = {at for at, name in kept.items() if IDENTIFIER.fullmatch(name)}
    named = [at for at, name in kept.items() if key_of(name) in LABEL_NAMES]
    if label is None and len(named) > 1:
        both = " and ".join(repr(kept[at]) for at in named)
        raise InputError(f"{path} has the columns {both}. Name the label with data.label.")
    if label is not None:
        label_at = table.find(label)
    else:
        label_at = named[0] if named else max(kept, default=0)
    features = [at for at in kept if at != label_at and at not in identifiers]
    if not features:
        raise InputError(f"{path} needs a label column and at least one column of features.")
    if left_out := [kept[at] or "(unnamed)" for at in sorted(identifiers - {label_at})]:
        _warn(f"Left out of {path} as identifiers: {', '.join(left_out)}. Rename one to use it.")
    return label_at, features


def _empty_columns(table: Table, names: Mapping[int, str]) -> list[int]:
    empty = [at for at, name in names.items() if key_of(name) not in LABEL_NAMES]
    for _, cells in table.rows():
        if not (empty := [at for at in empty if cells[at] == ""]):
            break
    return empty


def _labels(table: Table, position: int) -> list[str]:
    advice = "If another column holds the classes, name it with data.label."
    labels = []
    for index, cells in table.rows():
        cell = cells[position]
        if cell != "-" and is_missing(cell):
            raise table.refusal(index, position, "the label is missing.")
        readings = [each for mark in MARKS if (each := number(cell, mark)) is not None]
        value = min(readings, key=abs, default=None)  # The label 1.000 is class 1.
        if value is not None and not value.is_integer():
            raise table.refusal(index, position, f"the label {cell} is not a class. {advice}")
        labels.append(text_of(cell) if value is None else str(int(value)))
    counts = Counter(map(key_of, labels))
    if len(labels) >= ROWS_TO_JUDGE_A_COLUMN:
        if len(counts) > 0.9 * len(labels):
            cause = f"{len(labels):,} rows have {len(counts):,} different labels. {advice}"
            raise table.refusal(table.start, position, cause)
        if not table.has_header and counts[key_of(labels[0])] == 1:
            cause = f"only this row has the label {labels[0]!r}. If it is a header, call that "
            raise table.refusal(table.start, position, cause + "column label.")
        if lone := [label for label in labels if counts[key_of(label)] == 1]:
            _warn(f"In {table.sheet.path}, these labels occur once. Misspelt? {lone[:10]}")
    return labels


def _warn_of_counters(values: Tensor, features: Sequence[str], path: Path) -> None:
    if len(values) < ROWS_TO_JUDGE_A_COLUMN:
        return
    whole = (values == values.round()).all(0).nonzero().flatten().tolist()
    if names := [features[at] for at in whole if len(values[:, at].unique()) == len(values)]:
        _warn(
            f"In {path}, every row has another whole number in {', '.join(names)}. If these are "
            f"identifiers and not measurements, leave them out with data.drop={names}."
        )


def _warn(message: str) -> None:
    warnings.warn(message, MargraveWarning, stacklevel=3)
