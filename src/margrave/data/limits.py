"""Limits on the size of what we read, checked before anything is allocated or unpacked."""

import math
from collections.abc import Sequence
from pathlib import Path

from margrave.core.errors import InputError

MAX_EXAMPLES = 100_000_000
MAX_CLASSES = 100_000
MAX_VALUES_PER_EXAMPLE = 2**26
MAX_IMAGE_PIXELS = 120_000_000
MAX_TABLE_BYTES = 2**29
MAX_TABLE_CELLS = 100_000_000
MAX_TABLE_COLUMNS = 100_000
MAX_CATEGORIES = 100
MAX_NAMED_CATEGORIES = 1000
MAX_ENCODED_VALUES = 2**29
MAX_EXPANSION = 200
ALWAYS_UNPACKED_BYTES = 2**26


def check_shape(shape: Sequence[int], source: object) -> None:
    """Refuse an array of examples that is empty or larger than any real data set."""
    if not shape or min(shape) < 1:
        raise InputError(f"{source} holds no examples: its shape is {tuple(shape)}.")
    if shape[0] > MAX_EXAMPLES or math.prod(shape[1:]) > MAX_VALUES_PER_EXAMPLE:
        raise InputError(
            f"{source} claims the shape {tuple(shape)}, but the limits are {MAX_EXAMPLES:,} "
            f"examples and {MAX_VALUES_PER_EXAMPLE:,} values in each."
        )


def check_expansion(unpacked: int, path: Path) -> None:
    """Refuse a decompression bomb, or a header that promises far more than the file can hold."""
    packed = path.stat().st_size
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{path} has {packed:,} bytes and claims to unpack to {unpacked:,}, past the limit of "
            f"{MAX_EXPANSION} times its size. If the file is sound, store it uncompressed."
        )
