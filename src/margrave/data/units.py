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


def extremes(stored: Tensor) -> tuple[float, float]:
    """Return the least and the greatest value, a few rows at a time. Bytes are pixels."""
    if stored.dtype == torch.uint8:
        return 0.0, 1.0
    step = max(1, CHUNK_BYTES // (4 * math.prod(stored.shape[1:])))
    low, high = math.inf, -math.inf
    for start in range(0, len(stored), step):
        ends = stored[start : start + step].aminmax()
        low, high = min(low, float(ends.min)), max(high, float(ends.max))
    return low, high


def box_of(inputs: list[Tensor], how: Reading) -> tuple[float, float] | None:
    """Return [0, 1] if all values lie in it. Otherwise note whether they are raw values."""
    lows, highs = zip(*map(extremes, inputs), strict=True)
    if min(lows) >= 0 and max(highs) <= 1:
        return 0.0, 1.0
    if len(inputs[0].shape) != 4 or max(highs) > LARGEST_SCALED_PIXEL:
        how.log.guesses["pixels"] = False
    return None
