"""A one-dimensional convolutional network that is built to be certified."""

import math
from collections import OrderedDict

from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from margrave import layers
from margrave.core.errors import InputError
from margrave.layers.signals import L2Pool1d, PatchConv1d
from margrave.models.inputs import Statistic, standardiser
from margrave.models.lipschitz import EvenWidth
from margrave.models.registry import architecture

FIRST_STRIDE, LATER_STRIDE = 8, 4
# Convolutions shorten a signal until it has at most this many steps.
MOST_STEPS = 16


@architecture("bronet1d")
def bronet1d(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    width: EvenWidth = 64,
    windows: PositiveInt = 2,
    dense_width: EvenWidth = 64,
    dense_depth: NonNegativeInt = 1,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Sequential:
    """Build orthogonal convolutions over time, l2 pooling into ``windows``, and a dense BRONet.

    The pooling measures the energy of each feature, wherever in a window it occurs.
    It maps raw signals ``(batch, channels, length)`` to logits ``(batch, classes)``.
    """
    if len(input_shape) != 2:
        raise InputError(f"bronet1d takes signals (channels, length), not the shape {input_shape}.")
    channels, length = input_shape
    body: list[nn.Module] = []
    stride = min(FIRST_STRIDE, math.isqrt(length))
    while len(body) < 4 or length > MOST_STEPS:
        body += [PatchConv1d(channels, width, stride), layers.MaxMin()]
        channels, length = width, math.ceil(length / stride)
        stride = LATER_STRIDE if length > MOST_STEPS else min(2, length)
    window = math.ceil(length / windows)
    features = width * math.ceil(length / window)
    dense = [nn.Flatten(), layers.linear("cholesky", features, dense_width), layers.MaxMin()]
    for _ in range(dense_depth):
        dense += [layers.linear("bro", dense_width, dense_width), layers.MaxMin()]
    parts = OrderedDict(
        standardise=standardiser(input_shape, mean, std),
        backbone=nn.Sequential(*body),
        neck=L2Pool1d(window),
        dense=nn.Sequential(*dense),
        head=layers.NormalisedLinear(dense_width, classes),
    )
    return nn.Sequential(parts)
