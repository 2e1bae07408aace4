"""Inputs and labels in NumPy files, under the names that Keras, MedMNIST and others use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.found import SPLIT_NAMES, Found, decoded, visible, words_of
from margrave.data.labels import classes_and_labels, classes_counted
from margrave.data.npy import Stored, arrays_in
from margrave.data.options import SIGNAL_RATIO, SIGNALS, ArrayLayout, Reading
from margrave.data.split import Split
from margrave.data.storage import store
from margrave.data.units import box_of, divisor

INPUT_WORDS = {"x", "image", "images", "imgs", "input", "inputs", "data", "features"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
UNNAMED = {"arr_0": "inputs", "arr_1": "labels"}
CHANNEL_COUNTS = (1, 2, 3, 4)
SMALLEST_IMAGE_SIDE = 8
LAYOUTS = {
    (3, "image"): "grey images (height, width)",
    (3, "signal"): "signals (channels, length)",
    (3, "signal-channels-last"): "signals (length, channels)",
    (4, "image"): "images (channels, height, width)",
    (4, "image-channels-last"): "images (height, width, channels)",
}


@dataclass(frozen=True)
class Inputs:
    """A stored array, arranged to ``shape`` with channels first, and divided by ``divisor``."""

    array: Stored
    shape: tuple[int, ...]
    channels_last: bool
    is_single: bool
    divisor: float
    are_bytes: bool

    def chunks(self, dtype: type[np.generic]) -> Iterator[np.ndarray]:
        """Yield rows as ``dtype``. Only if they ``are_bytes`` may that be uint8."""
        chunks = self.array.chunks()
        start = 0
        for chunk in [np.concatenate(list(chunks))[None]] if self.is_single else chunks:
            moved = np.moveaxis(chunk, -1, 1) if self.channels_last else chunk
            values = moved.reshape(-1, *self.shape[1:])
            yield values if dtype == np.uint8 else self._floats(values, dtype, start)
            start += len(chunk)

    def _floats(self, chunk: np.ndarray, dtype: type[np.generic], start: int) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            values = chunk.astype(dtype) / dtype(self.divisor)
            finite = np.isfinite(values.astype(np.float32, copy=False))
        if not (finite := finite.reshape(len(values), -1).all(1)).all():
            raise InputError(
                f"Example {start + finite.argmin()} of {self.array} holds NaN or an infinite value."
            )
        return values


def holds_arrays(folder: Path) -> bool:
    return any(_purpose(array) for array in _arrays_beside(folder))


def read_arrays(path: Path, how: Reading) -> Found:
    pairs = _pairs(path)
    inputs, raw = {}, {}
    for name, (stored, stored_labels) in pairs.items():
        each = arranged(stored, how)
        dtype = np.uint8 if each.are_bytes else np.float32
        inputs[name] = store(each.chunks(dtype), each.shape, dtype, [stored.path], repr(each))
        raw[name] = _read_labels(stored_labels)
        if len(inputs[name]) != len(raw[name]):
            raise InputError(
                f"{stored} holds {len(inputs[name]):,} examples, but {stored_labels.name} holds "
                f"{len(raw[name]):,} labels."
            )
    if len({each.dtype for each in inputs.values()}) > 1:
        raise InputError(f"{path} mixes uint8 pixels with other values. Save all splits alike.")
    if any(each.dtype.kind == "U" for each in raw.values()):
        texts = {name: each.astype(str).tolist() for name, each in raw.items()}
        sources = {name: stored for name, (_, stored) in pairs.items()}
        classes, labels = classes_and_labels(texts, sources, how)
    else:
        labels = {name: torch.from_numpy(each) for name, each in raw.items()}
        classes = classes_counted(labels, path)
    splits = {name: Split(inputs[name], labels[name]) for name in pairs}
    return Found(splits, classes=classes, box=box_of(list(inputs.values()), how))


def inputs_in(path: Path) -> Stored:
    """Pick the array of new inputs in a file: the only one, or the test inputs."""
    arrays = arrays_in(path)
    for purpose in (("test", "inputs"), (None, "inputs")):
        if named := [array for array in arrays if _purpose(array) == purpose]:
            if others := [array.name for array in arrays if array != named[0]]:
                note(f"Reading {named[0]}, and not {listed(others)}.")
            return named[0]
    if len(arrays) != 1:
        raise InputError(f"{path} holds {_names(arrays)}. Name the inputs x, or save them alone.")
    return arrays[0]


def arranged(array: Stored, how: Reading, like: Sequence[int] | None = None) -> Inputs:
    """Decide an array's layout and units. ``like`` is the shape of one input of the model."""
    shape, dtype = array.header()
    if dtype.kind not in "biuf":
        raise InputError(f"{array} holds text, but inputs must be numbers.")
    is_single = like is not None and shape in _layouts(like)
    shape = (1, *shape) if is_single else shape
    if len(shape) < 2:
        raise InputError(f"{array} has the shape {shape}, but needs one row for each example.")
    layout = _layout(array, shape, dtype, how, like) if len(shape) in (3, 4) else ""
    channels_last = layout.endswith("-last")
    if channels_last:
        shape = (shape[0], shape[-1], *shape[1:-1])
    elif layout == "image" and len(shape) == 3:
        shape = (shape[0], 1, *shape[1:])
    if dtype == np.uint8 or (dtype.type is np.uint16 and len(shape) > 2):
        white = int(np.iinfo(dtype).max)
        why = f"{dtype.name} values are taken as pixels from 0 to {white}"
        by = divisor(how, array.path, dtype.name, white, why)
    else:
        by = how.option("divide_by") or 1
    return Inputs(array, shape, channels_last, is_single, by, dtype == np.uint8 and by == 255)


def _layout(
    array: Stored, shape: tuple[int, ...], dtype: np.dtype, how: Reading, like: Sequence[int] | None
) -> str:
    axes, (first, *middle, last) = len(shape), shape[1:]
    if (axes, how.layout) in LAYOUTS:
        return str(how.option("layout"))
    shapes = {
        "image": (1, first, last) if axes == 3 else shape[1:],
        "signal": shape[1:],
        "image-channels-last": (last, first, *middle),
        "signal-channels-last": (last, first),
    }
    possible = [name for name in get_args(ArrayLayout) if (axes, name) in LAYOUTS]
    fitting = [name for name in possible if like and shapes[name] == tuple(like)]
    if axes == 3:
        usual = (
            "image" if dtype == np.uint8 or min(first, last) >= SMALLEST_IMAGE_SIDE else "signal"
        )
        is_long = max(first, last) >= SIGNAL_RATIO * min(first, last)
        if how.guessed.get(SIGNALS) and is_long and (dtype.kind == "f" or usual == "signal"):
            usual = "signal" if last > first else "signal-channels-last"
    else:
        few = last in CHANNEL_COUNTS and last < first
        ends = few and (first not in (1, 3) or last == 1 < first < middle[0])
        usual = "image-channels-last" if ends else "image"
    # The training data's layout settles the matter only for arrays of their shape.
    same = how.earlier("stored_shape") == list(shape[1:])
    choices = [how.earlier("layout") if same else None, usual, *fitting]
    layout = str(next(name for name in choices if name in (fitting or possible)))
    how.guess(array.path, "layout", layout, f"{shape[1:]} is read as {LAYOUTS[axes, layout]}")
    how.log.guesses.setdefault("stored_shape", list(shape[1:]))
    return layout


def _layouts(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes in which one input of ``shape`` may be saved with no batch axis."""
    if len(shape) != 3:
        return [tuple(shape), *([tuple(shape[::-1])] if len(shape) == 2 else [])]
    channels, *sides = shape
    return [tuple(shape), (*sides, channels), *([tuple(sides)] if channels == 1 else [])]


def _read_labels(array: Stored) -> np.ndarray:
    """Return one int64 or text label for each example."""
    shape, dtype = array.header()
    if len(shape) > 2:
        raise InputError(f"{array} has the shape {shape}, but needs one label for each example.")
    labels = np.concatenate(list(array.chunks())).reshape(shape[0], -1)
    if labels.shape[1] > 1:
        hot = labels != 0
        if dtype.kind in "SU" or (hot.sum(1) != 1).any() or (labels[hot] != 1).any():
            raise InputError(f"{array} has several labels for an example, and is not one-hot.")
        return labels.argmax(1)
    labels = labels[:, 0]
    if dtype.kind == "S":
        spellings, positions = np.unique(labels, return_inverse=True)
        return np.array([each and decoded(each).unicode_markup for each in spellings], str)[
            positions
        ]
    if dtype.kind == "U":
        return labels
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    if (whole != labels).any():
        first = (whole != labels).argmax()
        raise InputError(f"Label {first} of {array} is {labels[first]}, not a whole number.")
    return whole


def _arrays_beside(folder: Path) -> list[Stored]:
    return [Stored(path) for path in visible(folder) if path.suffix.lower() == ".npy"]


def _purpose(array: Stored) -> tuple[str | None, str] | None:
    """Read the split, if any, and "inputs" or "labels" from a name such as x_train or trainY."""
    if array.name in UNNAMED:
        return None, UNNAMED[array.name]
    words = words_of(array.name)
    split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
    last = next((word for word in reversed(words) if word not in SPLIT_NAMES), "")
    if last in LABEL_WORDS:
        return split, "labels"
    return (split, "inputs") if last in INPUT_WORDS else None


def _pairs(path: Path) -> dict[str, tuple[Stored, Stored]]:
    """Find the inputs and labels of each split. An .npy file finds its labels beside it."""
    if path.is_dir():
        arrays = _arrays_beside(path)
    elif path.suffix.lower() == ".npy":
        split, role = _purpose(Stored(path)) or (None, None)
        other = (split, "labels" if role == "inputs" else "inputs")
        beside = [array for array in _arrays_beside(path.parent) if _purpose(array)]
        arrays = [Stored(path), *(array for array in beside if _purpose(array) == other)]
        if unread := [array.name for array in beside if array not in arrays]:
            note(f"Not read: {listed(unread)} beside {path}. Give their folder to read them all.")
    else:
        arrays = arrays_in(path)
    found: dict[tuple[str, str], Stored] = {}
    for array in arrays:
        if purpose := _purpose(array):
            key = (purpose[0] or "train", purpose[1])
            if found.setdefault(key, array) != array:
                raise InputError(f"Both {found[key]} and {array.name} could be the {key[1]}.")
    splits = sorted({split for split, _ in found})
    if not found or len(found) != 2 * len(splits):
        raise InputError(
            f"Cannot pair inputs with labels: {path} offers {_names(arrays)}. Name them x and y, "
            "x_train, y_train, x_test and y_test, or train_images, train_labels and so on."
        )
    if unused := [array.name for array in arrays if array not in found.values()]:
        note(f"Left out of {path}, as neither inputs nor labels by name: {listed(unused)}.")
    return {split: (found[split, "inputs"], found[split, "labels"]) for split in splits}


def _names(arrays: Sequence[Stored]) -> str:
    return ", ".join(array.name for array in arrays[:12]) or "no arrays"
