"""From a name or a path to three splits."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from margrave.core.columns import Kind
from margrave.core.errors import InputError, warn
from margrave.core.settings import ShareBelowOne, checked_options
from margrave.core.text import listed
from margrave.data.dividing import Files, copies_warning, divide, lone_classes_warning, ties_warning
from margrave.data.encoding import announce, encoded, learn, record_of, warn_of_new_cells
from margrave.data.framing import Framing
from margrave.data.labels import in_order, numbered, numbers_of, relabel
from margrave.data.numbers import Mark
from margrave.data.options import (
    SIGNAL_RATIO,
    SIGNALS,
    Columns,
    Header,
    Layout,
    Separator,
    reading_options,
)
from margrave.data.seen import Seen
from margrave.data.sheets import FRAME, Sheet, frame_sheet, is_frame
from margrave.data.sources import locate, read
from margrave.data.split import Data, Split

# The options that say what the values of an example are, and not where they are in a file.
VALUE_OPTIONS = ("decimal", "divide_by", "exact_labels", "day_first", "guessed")
LEARNT = ("columns", "unused", "identifier")


def load_data(
    source: str | Path | Any,
    *,
    validation: ShareBelowOne | None = None,
    test: Annotated[float, Field(gt=0, le=1)] | None = None,
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 0,
    size: PositiveInt
    | Annotated[list[PositiveInt], Field(min_length=2, max_length=3)]
    | None = None,
    label: str | int | None = None,
    drop: Columns | None = None,
    decimal: Mark | None = None,
    units: Literal["std", "raw"] | None = None,
    classes: dict[str, int | str] | list[int | str] | None = None,
    keep: Columns | None = None,
    separator: Separator | None = None,
    header: Header | None = None,
    sheet: str | None = None,
    exact_labels: bool | None = None,
    layout: Layout | None = None,
    divide_by: PositiveFloat | None = None,
    kinds: dict[str, Kind] | None = None,
    day_first: bool | None = None,
    group: str | int | None = None,
    time: str | int | None = None,
    guessed: dict[str, Any] | None = None,
) -> Data:
    """Load a data set by its name or path, or from a DataFrame. The format is recognised.

    Where the files define no such split, ``seed`` draws, class by class, the share ``test`` of
    all examples (20%) and the share ``validation`` of the rest (10%, at most 5,000). Copies of
    an example stay in one split. ``classes`` lists the classes in the order of a model's outputs,
    or maps their names to other names.
    Image files are scaled and cropped to ``size``: a side, (height, width) or (channels, height,
    width). In a table, ``label`` names the column of classes, ``drop`` columns to leave out and
    ``decimal`` the decimal mark. ``units`` says whether a radius counts in the training
    examples' standard deviations, as it does for tables, or in raw units, as it does for images.
    Rows that share the column ``group`` stay in one split, and ``time`` tests on the latest rows.
    The other options override what a reader would guess; see docs/data.md.

    >>> inputs, labels = load_data("digits").test
    >>> inputs.shape[1:], len(inputs) == len(labels)
    (torch.Size([1, 8, 8]), True)
    """
    given = {key: value for key, value in locals().items() if key != "source" and value is not None}
    options = checked_options(load_data, given, "data")
    place = frame_sheet(source) if is_frame(source) else locate(source)
    files = read_files(place, options, learns=True)
    check_applied(files, options)
    data = divided(_with_learnt_encoding(with_classes(files)))
    for line in data.warnings[len(files.warnings) :]:  # Readers have announced their own.
        warn(line)
    return data


def _with_learnt_encoding(files: Files) -> Files:
    """Encode a table again, by what its training rows alone say."""
    if not files.values:
        return files
    first, rows, ties = next(iter(files.values)), None, dict(files.ties)
    if "train" in files.splits:
        ties["train"] = replace(ties["train"], copies=files.keyed("train").keys)
        rows = divide(replace(files, ties=ties)).train.split.rows
    columns = learn(
        files.values[first], rows.numpy() if rows is not None and len(rows) else slice(None)
    )
    announce(columns, files.source)
    splits = {}
    for name, values in files.values.items():
        warn_of_new_cells(values, columns, files.source)
        splits[name] = encoded(files.splits[name], values, columns)
    guessed = files.options["guessed"] | {"columns": record_of(columns)}
    options = files.options | {"guessed": guessed}
    return replace(files, splits=splits, options=options, ties=ties, values={})


def recipe_options(data: Data) -> dict[str, Any]:
    """Return the options of ``data`` less what was learnt, which each training learns anew."""
    options = dict(data.options or {})
    if guessed := options.get("guessed"):
        options["guessed"] = {key: each for key, each in guessed.items() if key not in LEARNT}
    return options


def read_files(
    source: str | Path | Sheet,
    options: Mapping[str, Any],
    *,
    size: Collection[int] | None = None,
    framing: Framing | None = None,
    learns: bool = False,
) -> Files:
    """Read what ``locate`` returned. ``size`` and ``framing`` fit image files to a model."""
    how = replace(reading_options(options), learns=learns)
    found = read(source, replace(how, size=tuple(size) if size else how.size, framing=framing))
    source = source.path if isinstance(source, Sheet) else source
    splits = {name: replace(split, classes=found.classes) for name, split in found.splits.items()}
    shapes = {name: split.input_shape for name, split in splits.items()}
    shape = next(iter(shapes.values()))
    if len(set(shapes.values())) > 1:
        raise InputError(f"The splits of {source} hold inputs of different shapes: {shapes}.")
    if how.size and not size and shape[-len(how.size) :] != tuple(how.size):
        raise InputError(f"Only image files are resized, and {source} has the shape {shape}.")
    guessed = {**options.get("guessed", {}), **found.guesses}
    if len(shape) != 2 or not (how.layout or shape[1] >= SIGNAL_RATIO * shape[0]):
        guessed.pop(SIGNALS, None)
    options = {key: each for key, each in options.items() if key != "guessed"}
    options = {"seed": 0, **options} | ({"guessed": guessed} if guessed else {})
    return Files(**vars(replace(found, splits=splits)), source=source, options=options)


def check_applied(files: Files, given: Mapping[str, Any]) -> None:
    """Refuse those of the ``given`` options that have no effect on these files."""
    if files.test_name and "test" in given:
        raise InputError(f"{files.source} has its own test examples, so data.test cannot be set.")
    if ignored := [key for key in files.ignored if key in given]:
        raise InputError(f"data.{ignored[0]} has no effect on data such as {files.source}.")
    mapping = given.get("classes")
    if isinstance(mapping, dict) and (strange := sorted(mapping.keys() - set(files.classes))):
        raise InputError(
            f"data.classes maps {listed(strange)}, but the classes of {files.source} are "
            f"{listed(files.classes)}."
        )


def with_classes(files: Files) -> Files:
    """Rename or reorder the classes as the option ``classes`` says."""
    option = files.options.get("classes")
    if option is None:
        return files
    if isinstance(option, dict):
        names = [str(option.get(name, name)) for name in files.classes]
        classes = in_order(set(names))
        if all(isinstance(option.get(name), int) and option[name] >= 0 for name in files.classes):
            classes = numbered(max(option[name] for name in files.classes) + 1)
    else:
        names, classes = list(files.classes), tuple(map(str, option))
        if files.classes == numbered(len(classes)) and set(names) != set(classes):
            names = list(classes)
    table = numbers_of(names, classes, files.source)
    splits = {
        name: replace(split, labels=table[split.labels], classes=classes)
        for name, split in files.splits.items()
    }
    return replace(files, splits=splits, classes=classes)


def divided(files: Files, *, avoid: Tensor | None = None, by_position: bool = False) -> Data:
    """Make the three splits; see ``divide``."""
    parts = divide(files, avoid=avoid, by_position=by_position)
    train, held, test = parts.train.split, parts.validation.split, parts.test.split
    scale = scale_of(files, train, test) if counts_in_deviations(files) else None
    caveats = (*copies_warning(parts.copies(), len(test)), *lone_classes_warning(files))
    source = None if files.source == FRAME else str(files.source)
    return Data(
        *(train, held, test, files.classes, files.box, scale, source, files.options),
        warnings=(*files.warnings, *caveats, *ties_warning(files, test)),
        files=files,
    )


def counts_in_deviations(files: Files) -> bool:
    usual = "raw" if files.box or len(files.first.input_shape) > 1 else "std"
    return bool(files.options.get("units", "std" if are_signals(files.options) else usual) == "std")


def scale_of(files: Files, train: Split, test: Split) -> Tensor:
    measure = channel_deviations if are_signals(files.options) else deviations
    return measure(train if len(train) > 1 else test)


def are_signals(options: Mapping[str, Any] | None) -> bool:
    return bool((options or {}).get("guessed", {}).get(SIGNALS))


def recognised(seen: Seen, files: Files) -> Seen:
    """Add the keys of the image files that trained a model at another size than they have now."""
    shape = files.first.input_shape
    is_folder = isinstance(files.source, Path) and files.source.is_dir()
    for other in seen.shapes:
        if other != shape and len(other) == len(shape) == 3 and is_folder:
            resized = read_files(files.source, files.options, size=other)
            keys = [
                files.keyed(name).keys[resized.keyed(name).among(seen.trained)]
                for name in files.splits
            ]
            seen = seen.after([Seen(torch.cat(keys))])
    return seen


def load_like(source: str | Path, data: Data) -> Split:
    """Load more training examples, such as generated images, shaped and labelled as ``data``."""
    options = {key: each for key, each in (data.options or {}).items() if key in VALUE_OPTIONS}
    size = data.input_shape if len(data.input_shape) == 3 else None
    files = read_files(locate(source), options, size=size)
    if "train" not in files.splits:
        raise InputError(f"{source} holds only test examples, which must not be trained on.")
    split = files.splits["train"].subset(slice(None))
    if split.input_shape != data.input_shape or files.box != data.box:
        raise InputError(
            f"{source} holds inputs of shape {split.input_shape} in the range {files.box}, but "
            f"the data's have shape {data.input_shape} and range {data.box}."
        )
    split = relabel(split, data.classes, source)
    split.check_labels(len(data.classes))
    return split


def moments(split: Split) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of each feature in float64, a batch at a time."""
    origin = split.batch(slice(1))[0][0].double()  # So that a constant gives exactly 0.
    total, squares = torch.zeros_like(origin), torch.zeros_like(origin)
    for inputs, _ in split.batches():
        centred = inputs.double() - origin
        total += centred.sum(0)
        squares += centred.square().sum(0)
    variance = (squares - total.square() / len(split)).clamp(min=0) / max(1, len(split) - 1)
    return origin + total / len(split), variance.sqrt()


def deviations(split: Split) -> Tensor:
    """Return the scale in which a radius counts: each feature's deviation, or 1 if it has none."""
    found = moments(split)[1].float()
    for column in split.columns or ():  # The marks of categories and gaps are no measurements.
        found[[*column.indices] if column.kind == "category" else []] = 1
        found[[] if column.gap is None else [column.gap]] = 1
    constant = (found == 0).flatten().nonzero().flatten().tolist()
    if constant:
        names = [split.features[at] if split.features else at + 1 for at in constant]
        warn(
            f"{len(constant)} features never vary in the examples that set the scale "
            f"({listed(names)}). A radius counts in their raw units."
        )
    return found.where(found > 0, 1.0)


def channel_deviations(split: Split) -> Tensor:
    """Return the deviations over examples and time, as (channels, 1); 1 where there is none."""
    mean, deviation = moments(split)
    found = (deviation.square().mean(1) + mean.var(1, correction=0)).sqrt().float()[:, None]
    return found.where(found > 0, 1.0)
