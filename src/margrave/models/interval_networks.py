"""ReLU networks for interval training, as Fast IBP makes them (Shi et al., arXiv 2103.17268)."""

import math
from collections.abc import Sequence

from pydantic import PositiveInt
from torch import nn

from margrave.models.inputs import Statistic, image_shape, standardiser
from margrave.models.registry import architecture

Convolutions = Sequence[tuple[PositiveInt, PositiveInt, PositiveInt]]


def _block(layer: nn.Linear | nn.Conv2d, normalisation: nn.Module) -> list[nn.Module]:
    """A ReLU layer of fan-in n multiplies radii by about n·E|W|/2. This deviation makes that 1."""
    nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
    return [layer, normalisation, nn.ReLU(inplace=True)]


@architecture("ibp-net")
def ibp_net(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    convolutions: Convolutions = ((16, 4, 2), (32, 4, 2)),
    widths: Sequence[PositiveInt] = (256,),
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Module:
    """Convolutions, each (channels, kernel, stride), then dense layers of ``widths``.

    BatchNorm precedes every ReLU, and the weights start so small that intervals do not grow.
    With no convolutions it takes inputs of any shape.
    """
    layers: list[nn.Module] = [standardiser(input_shape, mean, std)]
    channels, *sides = input_shape
    for filters, kernel, stride in convolutions:
        image_shape("ibp-net", (channels, *sides), least=2 - kernel % 2)
        padding = (kernel - 1) // 2
        convolution = nn.Conv2d(channels, filters, kernel, stride, padding, bias=False)
        layers += _block(convolution, nn.BatchNorm2d(filters))
        channels, sides = filters, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    layers.append(nn.Flatten())
    features = channels * math.prod(sides)
    for width in widths:
        layers += _block(nn.Linear(features, width, bias=False), nn.BatchNorm1d(width))
        features = width
    return nn.Sequential(*layers, nn.Linear(features, classes))
