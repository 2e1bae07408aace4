"""From a name or a path to three splits."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from margrave.core.errors import InputError, MargraveWarning
from margrave.core.registry import checked_options
from margrave.data.labels import numbered, numbers_of, relabel
from margrave.data.numbers import Mark
from margrave.data.sources import Reading, locate, read
from margrave.data.split import Data, Split, hold_out

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
MOST_VALIDATION_EXAMPLES = 5000
VALUES_PER_BATCH = 2**22


def load_data(
    source: str | Path,
    *,
    validation: Annotated[float, Field(ge=0, lt=1)] | None = None,
    test: Annotated[float, Field(gt=0, le=1)] | None = None,
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 0,
    size: PositiveInt
    | Annotated[list[PositiveInt], Field(min_length=2, max_length=3)]
    | None = None,
    label: str | int | None = None,
    drop: list[str | int] | str | int | None = None,
    decimal: Mark | None = None,
    units: Literal["std", "raw"] | None = None,
) -> Data:
    """Load a data set by its name or path; the format is recognised from what is there.

    Where the files define no such split, ``seed`` draws, class by class, the share ``test`` of
    all examples (20%) and the share ``validation`` of the rest (10%, at most 5,000).
    Image files are scaled and cropped to ``size``: a side, (height, width) or (channels, height,
    width). In a table, ``label`` names the column of classes, ``drop`` columns to leave out and
    ``decimal`` the decimal mark. ``units`` says whether a radius counts in the training
    examples' standard deviations, as it does for tables, or in raw units, as it does for images.
    """
    given: dict[str, Any] = {"validation": validation, "test": test, "seed": seed, "size": size}
    given |= {"label": label, "drop": drop, "decimal": decimal, "units": units}
    options = {key: value for key, value in given.items() if value is not None}
    options = checked_options(load_data, options, "data")
    source = locate(source)
    how = reading_options(options)
    found = read(source, how)
    splits = {name: replace(split, classes=found.classes) for name, split in found.splits.items()}
    _check_shapes(splits, how, source)
    train, held, tested = _divide(splits, options, source)
    if options.get("units", "raw" if found.box or len(train.input_shape) > 1 else "std") == "std":
        scale = _deviations(train if len(train) > 1 else tested)
    else:
        scale = None
    return Data(train, held, tested, found.classes, found.box, scale, str(source), options)


def load_like(source: str | Path, data: Data) -> Split:
    """Load more training examples, such as generated images, shaped and labelled as ``data``."""
    size = data.input_shape if len(data.input_shape) == 3 else None
    found = read(locate(source), Reading(size=size))
    if "train" not in found.splits:
        raise InputError(f"{source} holds only test examples, which must not be trained on.")
    split = replace(found.splits["train"], classes=found.classes).subset(slice(None))
    if split.input_shape != data.input_shape or found.box != data.box:
        raise InputError(
            f"{source} holds inputs of shape {split.input_shape} in the range {found.box}, but "
            f"the data's have shape {data.input_shape} and range {data.box}."
        )
    if found.classes != numbered(len(found.classes)):
        numbers_of(found.classes, data.classes, source)
    split = relabel(split, data.classes)
    split.check_labels(len(data.classes))
    return split


def moments(split: Split) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of each feature in float64, a batch at a time."""
    origin = split.batch(slice(1))[0][0].double()  # So that a constant gives exactly 0.
    total, squares = torch.zeros_like(origin), torch.zeros_like(origin)
    for inputs, _ in split.batches(max(1, VALUES_PER_BATCH // origin.numel())):
        centred = inputs.double() - origin
        total += centred.sum(0)
        squares += centred.square().sum(0)
    variance = (squares - total.square() / len(split)).clamp(min=0) / max(1, len(split) - 1)
    return origin + total / len(split), variance.sqrt()


def reading_options(options: dict[str, Any]) -> Reading:
    size, drop = options.get("size"), options.get("drop", [])
    return Reading(
        size=(size, size) if isinstance(size, int) else size,
        label=str(options["label"]) if "label" in options else None,
        drop=[str(name) for name in (drop if isinstance(drop, list) else [drop])],
        decimal=options.get("decimal"),
    )


def _check_shapes(splits: dict[str, Split], how: Reading, source: object) -> None:
    shapes = {name: split.input_shape for name, split in splits.items()}
    shape = next(iter(shapes.values()))
    if len(set(shapes.values())) > 1:
        raise InputError(f"The splits of {source} hold inputs of different shapes: {shapes}.")
    if how.size and shape[-len(how.size) :] != tuple(how.size):
        raise InputError(f"Only image files are resized, and {source} has the shape {shape}.")


def _divide(
    splits: dict[str, Split], options: dict[str, Any], source: object
) -> tuple[Split, Split, Split]:
    seed = options["seed"]
    test = splits.get("test") or splits.get("validation")
    own_validation = splits.get("validation") if "test" in splits else None
    train = splits["train"] if "train" in splits else next(iter(splits.values())).subset(slice(0))
    if test is not None and "test" in options:
        raise InputError(f"{source} has its own test examples, so data.test cannot be set.")
    if options.get("test") == 1:
        train, test = train.subset(slice(0)), train
    elif test is None:
        train, test = hold_out(train, options.get("test", TEST_SHARE), seed)
        if not len(test):
            raise InputError(f"{source} has {len(train)} examples, too few to set some aside.")
    if own_validation is not None and "validation" not in options:
        # Subsets copy when they are read, which protects a mapped cache from being written to.
        train, held = hold_out(train, 0, seed)[0], own_validation.subset(slice(None))
    else:
        usual = min(VALIDATION_SHARE, MOST_VALIDATION_EXAMPLES / max(1, len(train)))
        train, held = hold_out(train, options.get("validation", usual), seed)
    return train, held, test.subset(slice(None))


def _deviations(split: Split) -> Tensor:
    deviations = moments(split)[1].float()
    constant = (deviations == 0).flatten().nonzero().flatten().tolist()
    if constant:
        names = [split.features[at] if split.features else str(at + 1) for at in constant[:10]]
        message = (
            f"{len(constant)} features never vary in the training examples ({', '.join(names)}). "
            "A radius counts in their raw units."
        )
        warnings.warn(message, MargraveWarning, stacklevel=3)
    return deviations.where(deviations > 0, 1.0)
