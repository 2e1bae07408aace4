"""New inputs for a model to classify: images, rows of tables and arrays."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.data import arrays
from margrave.data.found import name_of
from margrave.data.images import decode_images, is_image, survey
from margrave.data.limits import check_shape
from margrave.data.listing import UNREAD_IMAGES, files_under, images_among
from margrave.data.new_rows import NewRows, read_new_rows
from margrave.data.options import Reading
from margrave.data.sheets import Sheet, is_table
from margrave.data.split import Split
from margrave.data.storage import reading, store

WIDENING: tuple[type[np.generic], ...] = (np.uint8, np.float32, np.float64)


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """Inputs as a split whose labels are 0, and for each a name that says where it came from.

    Tables and float64 arrays stay in float64, so that a radius is measured from what was given.
    ``are_pixels`` says that all were image files or bytes, now in [0, 1]. The mappings go by
    the place in ``names``: rows of tables may have ``ids`` and ``flags``, and those with
    ``faults`` could not be read, and are not in ``split``.
    """

    names: list[str]
    split: Split
    are_pixels: bool
    ids: dict[int, str] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    flags: dict[int, list[str]] = field(default_factory=dict)

    @property
    def readable(self) -> list[str]:
        """The names of the inputs in ``split``."""
        return [name for at, name in enumerate(self.names) if at not in self.faults]

    @property
    def inputs(self) -> Tensor:
        return self.split.inputs


@dataclass(frozen=True)
class Part:
    """The inputs of one file or run of images. ``dtype`` is the narrowest that holds them."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: type[np.generic]
    chunks: Iterable[np.ndarray]
    are_pixels: bool
    table: NewRows | None = None


def read_unlabelled(
    paths: Sequence[Path],
    shape: tuple[int, ...] | None,
    *,
    features: Sequence[str] | None = None,
    how: Reading | None = None,
) -> Unlabelled:
    """Read files and folders as the training data were read, in flat memory.

    ``shape`` is the model's. Where that is no image's, or None, images get ``how.size`` or their
    own size.
    """
    how = how or Reading()
    parts = []
    for are_images, group in groupby(_files(paths, how), is_image):
        for path in group:
            if are_images:  # Neighbouring images are surveyed together.
                part = _images([path, *group], shape, how)  # noqa: B031
            elif is_table(path):
                part = _table(path, shape, features, how)
            else:
                part = _array(path, shape, how)
            shape = shape or part.shape
            _check_fit(part, shape)
            parts.append(part)
    assert shape is not None
    return _joined(parts, shape, paths[0])


def read_sheet(
    sheet: Sheet, shape: tuple[int, ...] | None, features: Sequence[str] | None, how: Reading
) -> Unlabelled:
    part = _table(sheet, shape, features, how)
    _check_fit(part, shape or part.shape)
    return _joined([part], shape or part.shape, sheet.path)


def _joined(parts: Sequence[Part], shape: tuple[int, ...], source: Path) -> Unlabelled:
    names = [name for part in parts for name in part.names]
    whole = (len(names), *shape)
    check_shape(whole, source)
    dtype = max((part.dtype for part in parts), key=WIDENING.index)
    chunks = (_widened(chunk, dtype).reshape(-1, *shape) for part in parts for chunk in part.chunks)
    split = Split(store(chunks, whole, dtype), torch.zeros(len(names), dtype=torch.long))
    new, start = Unlabelled(names, split, all(part.are_pixels for part in parts)), 0
    for part in parts:
        if table := part.table:
            places = {row: at for at, row in enumerate(table.rows, start)}
            new.ids.update((places[row], each) for row, each in table.ids.items())
            new.faults.update((places[row], each) for row, each in table.faults.items())
            new.flags.update((places[row], each) for row, each in table.flags.items())
        start += len(part.names)
    readable = [at for at in range(len(names)) if at not in new.faults]
    return replace(new, split=split.subset(torch.tensor(readable))) if new.faults else new


def _files(paths: Sequence[Path], how: Reading) -> Iterator[Path]:
    """Yield the files in the order given, with a folder's images in its place."""
    for path in paths:
        if path.is_dir():
            with reading(path, "a folder of images"):
                inside = images_among(list(files_under(path)), how)
            if not inside:
                raise InputError(f"There are no images in {path} that can be read.")
            yield from inside
        elif not path.is_file():
            raise InputError(f"There is no file or folder {path}.")
        elif is_image(path) or is_table(path) or path.suffix.lower() in (".npy", ".npz"):
            yield path
        elif path.suffix.lower() in UNREAD_IMAGES:
            raise InputError(f"The format of {path} cannot be read. Convert it to PNG or JPEG.")
        else:
            raise InputError(f"{path} is not named as an image, a table or a NumPy file.")


def _images(paths: list[Path], shape: tuple[int, ...] | None, how: Reading) -> Part:
    size = shape if shape and len(shape) == 3 else how.option("size")
    if how.size and tuple(size[-len(how.size) :]) == tuple(how.size):
        how.log.used.add("size")  # It agrees with the model.
    source = paths[0] if len(paths) == 1 else "the images"
    decoding = survey(paths, size, how, source, len(paths))
    chunks = decode_images(paths, decoding)
    are_pixels = decoding.dtype == np.uint8 or not decoding.raw
    return Part(list(map(name_of, paths)), decoding.shape, decoding.dtype, chunks, are_pixels)


def _table(
    source: Path | Sheet,
    shape: tuple[int, ...] | None,
    features: Sequence[str] | None,
    how: Reading,
) -> Part:
    new = read_new_rows(source, math.prod(shape) if shape else None, features, how)
    name = name_of(new.table.sheet.path)
    names = [f"{name}:{row}" for row in new.rows]
    return Part(names, (new.width,), np.float64, new.chunks(), False, new)


def _array(path: Path, shape: tuple[int, ...] | None, how: Reading) -> Part:
    inputs = arrays.arranged(arrays.inputs_in(path), how, shape)
    exact = np.can_cast(inputs.array.header()[1], np.float32)
    dtype = np.uint8 if inputs.are_bytes else np.float32 if exact else np.float64
    name = name_of(path)
    names = [f"{name}[{index}]" for index in range(inputs.shape[0])]
    are_pixels = inputs.are_bytes and len(inputs.shape) == 4
    return Part(names, inputs.shape[1:], dtype, inputs.chunks(dtype), are_pixels)


def _widened(chunk: np.ndarray, dtype: type[np.generic]) -> np.ndarray:
    """Turn bytes into the floats that they stand for, if other inputs are floats."""
    return chunk / np.float32(255) if chunk.dtype == np.uint8 != dtype else chunk


def _check_fit(part: Part, shape: tuple[int, ...]) -> None:
    """Accept the model's shape, give or take flattening and axes of length 1."""
    ours, theirs = ([side for side in each if side > 1] for each in (part.shape, shape))
    if ours != theirs and (math.prod(ours) != math.prod(theirs) or min(len(ours), len(theirs)) > 1):
        raise InputError(f"{part.names[0]} has the shape {part.shape}, not the model's {shape}.")
