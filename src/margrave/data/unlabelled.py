"""New inputs for a model to classify: images, rows of tables and arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.data import arrays
from margrave.data.images import files_under, is_image, read_images, survey
from margrave.data.numbers import Mark
from margrave.data.sheets import is_table
from margrave.data.tables import read_new_rows


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """Float inputs, and for each a name that says where it came from."""

    names: list[str]
    inputs: Tensor
    are_images: bool


def read_unlabelled(
    paths: Sequence[Path],
    shape: tuple[int, ...] | None,
    *,
    features: Sequence[str] | None = None,
    decimal: Mark | None = None,
    size: Sequence[int] | None = None,
) -> Unlabelled:
    """Read files and folders as the training data were read.

    ``shape`` is the model's. Where that is no image's, or None, images get ``size`` or their own.
    """
    names: list[str] = []
    parts = []
    files = list(_files(paths))
    for path in files:
        if isinstance(path, list):
            fitted = shape if shape and len(shape) == 3 else survey(path, size)[0]
            values, found = read_images(path, fitted, deep=True), list(map(str, path))
        elif is_table(path):
            rows, values = read_new_rows(
                path, math.prod(shape) if shape else None, features, decimal
            )
            found = [f"{path}:{row}" for row in rows]
        else:
            values = arrays.read_inputs(arrays.inputs_in(path), shape)
            found = [f"{path}[{index}]" for index in range(len(values))]
        shape = shape or tuple(values.shape[1:])
        parts.append(_shaped(values, shape, found[0]))
        names += found
    return Unlabelled(names, torch.cat(parts), all(isinstance(each, list) for each in files))


def _files(paths: Sequence[Path]) -> Iterator[Path | list[Path]]:
    """Yield each table or array, and each run of images together, in the order given."""
    images: list[Path] = []
    for path in paths:
        if path.is_dir():
            if not (inside := list(filter(is_image, files_under(path)))):
                raise InputError(f"There are no images in {path}.")
            images += inside
        elif not path.is_file():
            raise InputError(f"There is no file or folder {path}.")
        elif is_image(path):
            images.append(path)
        elif is_table(path) or path.suffix.lower() in (".npy", ".npz"):
            if images:
                yield images
            yield path
            images = []
        else:
            raise InputError(f"{path} is not named as an image, a table or a NumPy file.")
    if images:
        yield images


def _shaped(values: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """Accept the model's shape, give or take flattening and axes of length 1."""
    ours, theirs = ([side for side in each if side > 1] for each in (values.shape[1:], shape))
    if ours != theirs and (math.prod(ours) != math.prod(theirs) or min(len(ours), len(theirs)) > 1):
        raise InputError(
            f"{name} has the shape {tuple(values.shape[1:])}, not the model's {shape}."
        )
    return (values / 255 if values.dtype == torch.uint8 else values).reshape(-1, *shape)
