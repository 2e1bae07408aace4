"""Ordinary networks without skip connections. Each begins by standardising its inputs."""

import math
from collections.abc import Sequence
from itertools import pairwise

from pydantic import PositiveInt
from torch import nn

from margrave.core.errors import InputError
from margrave.layers.centring import BatchCentring
from margrave.models.inputs import Statistic, image_shape, standardiser
from margrave.models.mirroring import mirror
from margrave.models.registry import architecture


def _dense_layers(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
    return layers[:-1]


def _relu_chain(
    name: str,
    input_shape: tuple[int, ...],
    convolutions: Sequence[tuple[int, int, int, int]],
    widths: Sequence[int],
    mean: Statistic,
    std: Statistic,
) -> nn.Module:
    """Stack convolutions (channels, kernel, stride, padding), then dense layers."""
    layers: list[nn.Module] = [standardiser(input_shape, mean, std)]
    channels, *sides = image_shape(name, input_shape)
    for filters, kernel, stride, padding in convolutions:
        sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        if min(sides) < 1:
            raise InputError(f"Images of shape {input_shape} are too small for {name}.")
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU(inplace=True)]
        channels = filters
    return nn.Sequential(*layers, *_dense_layers(channels * math.prod(sides), *widths))


def _centred(chain: nn.Module) -> nn.Module:
    layers: list[nn.Module] = []
    for layer in chain.children():
        if isinstance(layer, nn.Linear):
            layers.append(centring := BatchCentring(layer.in_features))
            centring.nonexpansive = False  # LipLT must see through it, not stop at it.
        layers.append(layer)
    return nn.Sequential(*layers)


@architecture("mlp")
def mlp(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    widths: Sequence[PositiveInt] = (256, 256),
    mirrored: bool = False,
    centred: bool = False,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Module:
    """Dense ReLU layers of the given ``widths``, for inputs of any shape.

    ``mirrored`` and ``centred`` are as for ``convnet``.
    """
    layers = _dense_layers(math.prod(input_shape), *widths, classes)
    model: nn.Module = nn.Sequential(standardiser(input_shape, mean, std), *layers)
    model = _centred(model) if centred else model
    return mirror(model) if mirrored else model


@architecture("convnet")
def convnet(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    convolutions: Sequence[tuple[PositiveInt, PositiveInt, PositiveInt]] = ((16, 4, 2), (32, 4, 2)),
    widths: Sequence[PositiveInt] = (100,),
    mirrored: bool = False,
    centred: bool = False,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Module:
    """ReLU convolutions, each (channels, kernel, stride), then dense layers of ``widths``.

    A kernel of size k is padded with (k - 1) // 2 zeros. With ``mirrored``, hidden units share
    weights in pairs relu(u) and relu(-u), which CRM trains to a given certificate far sooner.
    With ``centred``, each dense layer's inputs lose their mean, which no Lipschitz bound pays for.
    """
    padded = [(filters, size, stride, (size - 1) // 2) for filters, size, stride in convolutions]
    model = _relu_chain("convnet", input_shape, padded, (*widths, classes), mean, std)
    model = _centred(model) if centred else model
    return mirror(model) if mirrored else model


_FOUR = ((32, 3, 1, 1), (32, 4, 2, 1), (64, 3, 1, 1), (64, 4, 2, 1))
_SIX = (*_FOUR, (64, 3, 1, 1), (64, 4, 2, 1))
_EIGHT = (
    *((64, 3, 1, 1), (64, 3, 1, 0), (64, 4, 2, 0)),
    *((128, 3, 1, 1), (128, 3, 1, 1), (128, 4, 2, 0)),
    *((256, 3, 1, 1), (256, 4, 2, 0)),
)


@architecture("4c3f")
def net_4c3f(
    input_shape: tuple[int, ...], classes: int, *, mean: Statistic = 0.0, std: Statistic = 1.0
) -> nn.Module:
    """The CRM paper's MNIST network: four convolutions and three dense layers."""
    return _relu_chain("4c3f", input_shape, _FOUR, (512, 512, classes), mean, std)


@architecture("6c2f")
def net_6c2f(
    input_shape: tuple[int, ...], classes: int, *, mean: Statistic = 0.0, std: Statistic = 1.0
) -> nn.Module:
    """The CRM paper's CIFAR-10 network. The GloRo paper gives this name to a different one."""
    return _relu_chain("6c2f", input_shape, _SIX, (512, classes), mean, std)


@architecture("8c2f")
def net_8c2f(
    input_shape: tuple[int, ...], classes: int, *, mean: Statistic = 0.0, std: Statistic = 1.0
) -> nn.Module:
    """The CRM paper's Tiny-ImageNet network: eight convolutions and two dense layers."""
    return _relu_chain("8c2f", input_shape, _EIGHT, (256, classes), mean, std)


@architecture("small-cnn")
def small_cnn(
    input_shape: tuple[int, ...], classes: int, *, mean: Statistic = 0.0, std: Statistic = 1.0
) -> nn.Module:
    """The FAT paper's small network: three pooled pairs of convolutions with BatchNorm."""
    channels, height, width = image_shape("small-cnn", input_shape, least=8)
    layers: list[nn.Module] = [standardiser(input_shape, mean, std)]
    for filters in (64, 128, 196):
        for before in (channels, filters):
            convolution = nn.Conv2d(before, filters, 3, padding=1)
            layers += [convolution, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
        channels = filters
    features = channels * (height // 8) * (width // 8)
    return nn.Sequential(*layers, *_dense_layers(features, 256, classes))
