"""What stored numbers stand for: pixels in [0, 1], or values as they are."""

import math

import torch
from torch import Tensor

from margrave.data.options import Reading
from margrave.data.storage import CHUNK_BYTES

# Images with no larger value are pixels that were standardised or given noise, not counts.
LARGEST_SCALED_PIXEL = 8


def divisor(how: Reading, source: object, kind: str, usual: float, why: str) -> float:
    """Return what values of the type ``kind`` are divided by: ``usual``, unless we know better."""
    if given := how.option("divide_by"):
        return float(given)
    name = f"divide_{kind}_by"
    if how.guessed.get("pixels") is False:
        usual, why = 1, "the model takes raw values, not pixels in [0, 1]"
    chosen = how.earlier(name) or usual
    how.guess(source, "divide_by", chosen, why, name=name)
    return float(chosen)


def box_of(inputs: list[Tensor], how: Reading) -> tuple[float, float] | None:
    """Return [0, 1] if all values lie in it. Otherwise note whether they are raw values."""
    low, high = 0.0, 1.0
    for stored in (each for each in inputs if each.dtype != torch.uint8):  # Bytes are pixels.
        step = max(1, CHUNK_BYTES // (4 * math.prod(stored.shape[1:])))
        for start in range(0, len(stored), step):
            ends = stored[start : start + step].aminmax()
            low, high = min(low, float(ends.min)), max(high, float(ends.max))
    if (low, high) == (0, 1):
        return low, high
    if len(inputs[0].shape) != 4 or high > LARGEST_SCALED_PIXEL:
        how.log.guesses["pixels"] = False
    return None
