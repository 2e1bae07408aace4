"""Inputs and labels in NumPy files, under the names that Keras, MedMNIST and others use."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.data.found import SPLIT_NAMES, Found, visible
from margrave.data.labels import classes_counted, classes_named, numbers_of
from margrave.data.npy import Stored, arrays_in
from margrave.data.split import Split
from margrave.data.storage import store

INPUT_WORDS = {"x", "image", "images", "imgs", "input", "inputs", "data", "features"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
UNNAMED = {"arr_0": "inputs", "arr_1": "labels"}
CHANNEL_COUNTS = (1, 2, 3, 4)
SMALLEST_IMAGE_SIDE = 8


def holds_arrays(folder: Path) -> bool:
    return any(_purpose(array) for array in _arrays_beside(folder))


def read_arrays(path: Path) -> Found:
    pairs = _pairs(path)
    inputs = {name: read_inputs(stored) for name, (stored, _) in pairs.items()}
    raw = {name: _read_labels(stored) for name, (_, stored) in pairs.items()}
    for name, (stored, stored_labels) in pairs.items():
        if len(inputs[name]) != len(raw[name]):
            raise InputError(
                f"{stored} holds {len(inputs[name]):,} examples, but {stored_labels.name} holds "
                f"{len(raw[name]):,} labels."
            )
    if len({each.dtype for each in inputs.values()}) > 1:
        raise InputError(f"{path} mixes uint8 pixels with other values. Save all splits alike.")
    if any(each.dtype.kind == "U" for each in raw.values()):
        texts = {name: each.astype(str).tolist() for name, each in raw.items()}
        classes = classes_named(texts.get("train", next(iter(texts.values()))), path)
        labels = {name: numbers_of(each, classes, pairs[name][1]) for name, each in texts.items()}
    else:
        labels = {name: torch.from_numpy(each) for name, each in raw.items()}
        classes = classes_counted(labels, path)
    boxed = all(
        each.dtype == torch.uint8 or (each.min() >= 0 and each.max() <= 1)
        for each in inputs.values()
    )
    splits = {name: Split(inputs[name], labels[name]) for name in pairs}
    return Found(splits, classes=classes, box=(0.0, 1.0) if boxed else None)


def inputs_in(path: Path) -> Stored:
    """Pick the array of new inputs in a file: the only one, or the test inputs."""
    arrays = arrays_in(path)
    for purpose in (("test", "inputs"), (None, "inputs")):
        if named := [array for array in arrays if _purpose(array) == purpose]:
            return named[0]
    if len(arrays) != 1:
        raise InputError(f"{path} holds {_names(arrays)}. Name the inputs x, or save them alone.")
    return arrays[0]


def read_inputs(array: Stored, like: Sequence[int] | None = None) -> Tensor:
    """Return bytes or float32 values with channels first. ``like`` is the shape of one input."""
    shape, dtype = array.header()
    if dtype.kind not in "biuf":
        raise InputError(f"{array} holds text, but inputs must be numbers.")
    if like is not None and shape in _layouts(like):
        single = np.concatenate(list(array.chunks()))[None]
        shape, chunks = single.shape, iter([single])
    else:
        chunks = array.chunks()
    if len(shape) < 2:
        raise InputError(f"{array} has the shape {shape}, but needs one row for each example.")
    channels_last = (
        len(shape) == 4
        and (like is None or shape[1:] != tuple(like))
        and shape[3] in CHANNEL_COUNTS
        and (shape[1] not in (1, 3) or shape[3] == 1 < shape[1] < shape[2])
        and shape[3] < shape[1]
    )
    if channels_last:
        shape = (shape[0], shape[3], shape[1], shape[2])
        chunks = (chunk.transpose(0, 3, 1, 2) for chunk in chunks)
    if dtype == np.uint8:
        values = store(chunks, shape, np.uint8, [array.path], array.name)
    else:
        values = store(_floats(chunks, array), shape, np.float32, [array.path], array.name)
    grey = len(shape) == 3 and (dtype == np.uint8 or min(shape[1:]) >= SMALLEST_IMAGE_SIDE)
    return values[:, None] if grey else values


def _layouts(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes in which one input of ``shape`` may be saved with no batch axis."""
    if len(shape) != 3:
        return [tuple(shape)]
    channels, *sides = shape
    return [tuple(shape), (*sides, channels), *([tuple(sides)] if channels == 1 else [])]


def _floats(chunks: Iterator[np.ndarray], array: Stored) -> Iterator[np.ndarray]:
    start = 0
    for chunk in chunks:
        with np.errstate(over="ignore", invalid="ignore"):
            values = chunk.astype(np.float32)
        finite = np.isfinite(values).reshape(len(values), -1).all(1)
        if not finite.all():
            raise InputError(
                f"Example {start + finite.argmin()} of {array} holds NaN or an infinite value."
            )
        is_deep_image = chunk.dtype.type is np.uint16 and chunk.ndim > 2
        yield values / 65535 if is_deep_image else values
        start += len(chunk)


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
    if dtype.kind in "SU":
        return np.char.decode(labels, errors="replace") if dtype.kind == "S" else labels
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
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", array.name)]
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
        beside = [array for array in _arrays_beside(path.parent) if _purpose(array) == other]
        arrays = [Stored(path), *beside]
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
    return {split: (found[split, "inputs"], found[split, "labels"]) for split in splits}


def _names(arrays: Sequence[Stored]) -> str:
    return ", ".join(array.name for array in arrays[:12]) or "no arrays"
