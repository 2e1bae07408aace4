"""Examples known by their content, whatever their file, position or storage type.

Runs store these keys, so the way in which they are computed must never change.
"""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest, xxh3_128

from margrave.data.split import Split
from margrave.data.streams import as_pixels

VALUES_PER_BATCH = 2**20


def example_keys(split: Split) -> Tensor:
    """Return one int64 for each example. Inputs that are equal in float32 have the same key."""
    keys = np.fromiter(chain.from_iterable(map(_keys, _stored_batches(split))), np.uint64)
    return torch.from_numpy(keys.view(np.int64))


def examples_identity(split: Split) -> str:
    """Return a name for exactly these inputs with these labels, in this order."""
    digest = xxh3_128(repr(split.input_shape).encode())
    for numbers in (example_keys(split), split.labels):
        digest.update(numbers.cpu().numpy().astype("<i8").tobytes())
    if split.stored.dtype == torch.float64:
        # Keys ignore what float32 rounds away, but a certificate holds for the exact input.
        for inputs in _stored_batches(split):
            remainder = inputs - inputs.float()
            digest.update(remainder[remainder.any(1)].numpy().astype("<f8").tobytes())
    return digest.hexdigest()


def digest_of(*numbers: Tensor) -> str:
    """Return one hash of several lists of keys or labels."""
    digest = xxh3_128(repr([len(each) for each in numbers]).encode())
    for each in numbers:
        digest.update(each.cpu().numpy().astype("<i8").tobytes())
    return digest.hexdigest()


def _stored_batches(split: Split) -> Iterator[Tensor]:
    """Yield the stored values of each batch, with one row for each example."""
    size = max(1, VALUES_PER_BATCH // max(1, math.prod(split.input_shape)))
    for start in range(0, len(split), size):
        part = slice(start, start + size)
        if split.rows is None:
            inputs = split.stored[part]
        else:
            inputs = split.stored.index_select(0, split.rows[part].to(split.stored.device))
        yield inputs.detach().cpu().reshape(len(inputs), -1).contiguous()


def _keys(inputs: Tensor) -> list[int]:
    """Hash a row as bytes if it consists of 8-bit pixels, stored as bytes or as floats."""
    if inputs.dtype == torch.uint8:
        return [xxh3_64_intdigest(row) for row in inputs.numpy()]
    floats = inputs.float() + 0.0  # The sum turns -0.0 into 0.0.
    pixels = as_pixels(floats)
    are_pixels = (pixels / 255 == floats).all(1).tolist()
    rows = zip(pixels.numpy(), floats.numpy().astype("<f4", copy=False), are_pixels, strict=True)
    return [
        xxh3_64_intdigest(as_bytes) if is_pixels else xxh3_64_intdigest(as_floats, seed=1)
        for as_bytes, as_floats, is_pixels in rows
    ]
