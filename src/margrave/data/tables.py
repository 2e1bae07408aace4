"""Tables as data: which column is the label, and which are features."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from margrave.core.errors import InputError, warn
from margrave.core.progress import note
from margrave.core.text import listed, printable
from margrave.data.columns import Table, open_table
from margrave.data.found import Found, split_named, visible
from margrave.data.headers import LABEL_NAMES
from margrave.data.labels import WHOLE_NUMBER, classes_and_labels, key_of
from margrave.data.numbers import MARKS, Cell, is_missing, is_number, number, text_of
from margrave.data.options import Reading
from margrave.data.sheets import is_table
from margrave.data.split import Split

IDENTIFIER = re.compile(
    r"(?i:|#|id|idx|index|row|no\.|nr\.?|uuid|unnamed: \d+|__index_level_\d+__|id[\W_].*"
    r"|.*[\W_](id|uuid|nr\.?|no\.)|(row|serial|record|case|sample|patient|customer|account)"
    r"([\W_]?code)?[\W_]?(id|no|number)|(zip|post(al)?)[\W_]?code)|.*[a-z](Id|ID)"
)
ROWS_TO_JUDGE_A_COLUMN = 20
# As a share of a column's range.
HARMLESS_ROUNDING = 1e-3
# Marks of a missing value that are also names: North America, a null result.
ALSO_CLASSES = {"NA", "Na", "na", "N/A", "n/a", "Null", "null", "NULL", "Nan"}


def split_tables(folder: Path, how: Reading) -> dict[str, Path]:
    """Return the tables named train, test and so on in a folder."""
    paths = [path for path in visible(folder) if is_table(path) and path.suffix != ".txt"]
    found: dict[str, Path] = {}
    for path in paths:
        if (split := split_named(path.stem)) and found.setdefault(split, path) != path:
            raise InputError(
                f"{folder} has two tables for the same split: {found[split].name} and {path.name}."
            )
    if found and (others := [path.name for path in paths if path not in found.values()]):
        how.warn(f"Left out of {folder}, as not named train, val or test: {listed(others)}.")
    return found


def read_tables(paths: Mapping[str, Path], how: Reading) -> Found:
    """Read one table for each split. The training table decides the columns and classes."""
    first_name = "train" if "train" in paths else next(iter(paths))
    first = open_table(paths[first_name], how, [how.label] if how.label else [])
    label_at, features_at = _roles(first, how)
    label, features = first.names[label_at], [first.names[at] for at in features_at]
    known = [label, *features] if first.has_header else []
    tables = {first_name: first}
    tables |= {name: open_table(paths[name], how, known) for name in paths if name != first_name}
    texts = {name: _labels(table, table.find(label)) for name, table in tables.items()}
    classes, labels = classes_and_labels(texts, paths, how)
    splits, ours = {}, set(map(key_of, first.names.values()))
    for name, table in tables.items():
        if theirs := [each for each in table.names.values() if key_of(each) not in ours]:
            note(f"Only {paths[name]} has the columns {listed(theirs)}, so they are not used.")
        values = _in_float32(table, features)
        named = tuple(features) if first.has_header else None
        splits[name] = Split(values, labels[name], features=named)
    _warn_of_counters(splits[first_name].stored, features, first.sheet.path, how.keep)
    how.log.guesses["pixels"] = False
    return Found(splits, classes=classes, box=None)


def _in_float32(table: Table, features: Sequence[str]) -> Tensor:
    """Return the values, and name the columns whose differences float32 blurs, as timestamps'."""
    chunks, lows, highs, errors = [], [], [], []
    for exact in table.values(_positions(table, features)):
        chunks.append(exact.astype(np.float32))
        lows.append(exact.min(0))
        highs.append(exact.max(0))
        errors.append(np.abs(exact - chunks[-1]).max(0))
    spans = np.max(highs, 0) - np.min(lows, 0)
    blurred = (spans > 0) & (np.max(errors, 0) > HARMLESS_ROUNDING * spans)
    if names := [features[at] for at in blurred.nonzero()[0]]:
        table.how.warn(
            f"In {table.sheet.path}, the values of {listed(names)} differ only in digits that "
            "float32 rounds, and figures are about the rounded values. Subtract an offset."
        )
    return torch.from_numpy(np.concatenate(chunks))


def read_new_rows(
    path: Path, count: int | None, features: Sequence[str] | None, how: Reading
) -> tuple[list[int], int, Iterator[np.ndarray]]:
    """Return the row numbers, width and values of new examples with ``count`` features."""
    table = open_table(path, how, features or ())
    unwanted = {table.find(name) for name in how.option("drop")}
    unwanted |= {table.find(label)} if (label := how.option("label")) else set()
    if features and table.has_header:
        positions = _positions(table, features)
        if needed := [table.names[at] for at in positions if at in unwanted]:
            raise InputError(f"The model needs {listed(needed)}, which cannot be left out.")
    else:
        positions = _unnamed_features(table, unwanted, count)
    if others := sorted(table.names.keys() - {*positions}):
        note(f"Columns of {path} that are not used: {listed([table.names[at] for at in others])}.")
    return [index for index, _ in table.rows()], len(positions), table.values(positions)


def _unnamed_features(table: Table, unwanted: set[int], count: int | None) -> list[int]:
    """Take the columns in order, less those that were no features in the training data."""
    how = table.how
    kept = {at: name for at, name in table.names.items() if at not in unwanted}
    identifiers = _identifiers(table, kept, how)
    positions = [at for at in kept if at not in identifiers and key_of(kept[at]) not in LABEL_NAMES]
    # Without a header, numbers name the same columns only in a file laid out as the training data.
    if len(positions) != count and (table.has_header or how.guessed.get("header") is False):
        earlier = [*how.guessed.get("drop", []), how.guessed.get("label")]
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


def _positions(table: Table, names: Sequence[str]) -> list[int]:
    positions = {key_of(name): position for position, name in table.names.items()}
    if missing := [name for name in names if key_of(name) not in positions]:
        raise InputError(f"{table.sheet.path} lacks the columns {listed(missing)}.")
    return [positions[key_of(name)] for name in names]


def _identifiers(table: Table, names: Mapping[int, str], how: Reading) -> set[int]:
    keep = {table.find(name) for name in how.option("keep")}
    keep |= {at for name in how.guessed.get("keep", []) if (at := table.position(name)) is not None}
    return {at for at, name in names.items() if at not in keep and IDENTIFIER.fullmatch(name)}


def _roles(table: Table, how: Reading) -> tuple[int, list[int]]:
    """Return the positions of the label and of the features."""
    path = table.sheet.path
    dropped = {table.find(name) for name in how.option("drop")}
    kept = {at: name for at, name in table.names.items() if at not in dropped}
    if empty := _empty_columns(table, kept):
        warn(f"Left out of {path} as empty: {printable(', '.join(kept.pop(at) for at in empty))}.")
    identifiers = _identifiers(table, kept, how)
    label = how.option("label")
    label_at = table.find(label) if label else _guess_label(table, kept, how)
    features = [at for at in kept if at != label_at and at not in identifiers]
    if not features:
        raise InputError(f"{path} needs a label column and at least one column of features.")
    if left_out := [kept[at] for at in sorted(identifiers - {label_at})]:
        warn(
            f"Left out of {path} as identifiers: {listed([n or '(unnamed)' for n in left_out])}. "
            f"To use one as a feature, set data.keep={left_out[:1]}."
        )
    return label_at, features


def _guess_label(table: Table, names: Mapping[int, str], how: Reading) -> int:
    path, earlier = table.sheet.path, how.earlier("label")
    named = [at for at, name in names.items() if key_of(name) in LABEL_NAMES]
    if earlier is not None and (at := table.position(earlier)) is not None and at in names:
        label_at, why = at, "it held the classes of the training data"
        if [at] != (named or [max(names)]):
            note(f"Read {path} as the training data, with data.label={earlier!r}.")
    elif len(named) > 1:
        both = " and ".join(repr(names[at]) for at in named)
        raise InputError(f"{path} has the columns {both}. Name the label with data.label.")
    elif named:
        label_at, why = named[0], "by its name, this column holds the classes"
    elif names:
        label_at, why = max(names), "the last column holds the classes"
    else:
        raise InputError(f"{path} needs a label column and at least one column of features.")
    how.guess(path, "label", names[label_at], why)
    return label_at


def _empty_columns(table: Table, names: Mapping[int, str]) -> list[int]:
    empty = [at for at, name in names.items() if key_of(name) not in LABEL_NAMES]
    for _, cells in table.rows():
        if not (empty := [at for at in empty if cells[at] == ""]):
            break
    return empty


def _labels(table: Table, position: int) -> list[str]:
    advice = "If another column holds the classes, name it with data.label."
    labels, doubtful = [], []
    spellings: dict[str, Cell] = {}
    merged: dict[str, list[str]] = {}
    for index, cells in table.rows():
        cell = cells[position]
        if cell in ALSO_CLASSES:
            doubtful.append((index, cell))
        elif cell != "-" and is_missing(cell):
            raise table.refusal(index, position, "the label is missing.")
        readings = [each for mark in MARKS if (each := number(cell, mark)) is not None]
        value = min(readings, key=abs, default=None)  # The label 1.000 is class 1.
        if value is None:
            labels.append(text_of(cell))
        elif value.is_integer():
            # A float would make one class of two long numbers.
            labels.append(str(int(cell if WHOLE_NUMBER.fullmatch(str(cell)) else value)))
            if cell != (first := spellings.setdefault(labels[-1], cell)):
                merged.setdefault(labels[-1], [text_of(first), text_of(cell)])
        else:
            raise table.refusal(index, position, f"the label {cell} is not a class. {advice}")
    if merged:
        label, written = next(iter(merged.items()))
        warn(f"In {table.sheet.path}, the labels {listed(written)} are both read as class {label}.")
    if doubtful:
        index, cell = doubtful[0]
        if all(label in ALSO_CLASSES or is_number(label) for label in set(labels)):
            raise table.refusal(index, position, f"the label is missing ({cell}).")
        table.how.warn(
            f"In {table.sheet.path}, {cell!r} is read as a class, in row {index} and "
            f"{len(doubtful) - 1:,} more. If it marks a missing label, remove those rows."
        )
    counts = Counter(map(key_of, labels))
    if len(labels) >= ROWS_TO_JUDGE_A_COLUMN:
        if len(counts) > 0.9 * len(labels):
            cause = f"{len(labels):,} rows have {len(counts):,} different labels. {advice}"
            raise table.refusal(table.start, position, cause)
        in_doubt = not table.has_header and table.how.header is None
        if in_doubt and counts[key_of(labels[0])] == 1:
            cause = f"only this row has the label {labels[0]!r}. If it is a header, set "
            raise table.refusal(table.start, position, cause + "data.header=true, else false.")
        if lone := [label for label in labels if counts[key_of(label)] == 1]:
            warn(f"In {table.sheet.path}, these labels occur once. Misspelt? {lone[:10]}")
    return labels


def _warn_of_counters(
    values: Tensor, features: Sequence[str], path: Path, keep: Sequence[str]
) -> None:
    if len(values) < ROWS_TO_JUDGE_A_COLUMN:
        return
    whole = (values == values.round()).all(0).nonzero().flatten().tolist()
    names = [features[at] for at in whole if len(values[:, at].unique()) == len(values)]
    if names := [name for name in names if key_of(name) not in map(key_of, keep)]:
        warn(
            f"In {path}, every row has another whole number in {listed(names)}. If these are "
            f"identifiers and not measurements, leave them out with data.drop={names[:10]}."
        )
