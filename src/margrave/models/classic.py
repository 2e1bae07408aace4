"""LeNet-5 and VGG-16, as the CondLR paper trains them."""

from collections import OrderedDict

import torch
from torch import nn

from margrave.models.inputs import Statistic, image_shape, standardiser
from margrave.models.registry import architecture

VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


@architecture("lenet5")
def lenet5(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two 5 × 5 convolutions of 20 and 50 channels, each pooled, and 500 dense units.

    Images with a side below 16 are padded, so that something is left after both convolutions.
    """
    channels, height, width = image_shape("lenet5", input_shape, least=4)
    padding = 2 if min(height, width) < 16 else 0
    for _ in range(2):
        height, width = ((side + 2 * padding - 4) // 2 for side in (height, width))
    first = nn.Conv2d(channels, 20, 5, padding=padding)
    if channels == 1:
        # Its outputs follow the format, in which CPUs pool far faster; the weight stays contiguous.
        first.weight.data = first.weight.data.to(memory_format=torch.channels_last)
    # Pooling commutes with the activation, which then has a quarter of the work.
    return _network(
        OrderedDict(
            conv1=first,
            pool1=nn.MaxPool2d(2),
            act1=nn.LeakyReLU(),
            conv2=nn.Conv2d(20, 50, 5, padding=padding),
            pool2=nn.MaxPool2d(2),
            act2=nn.LeakyReLU(),
            flatten=nn.Flatten(),
            dense=nn.Linear(50 * height * width, 500),
            act3=nn.LeakyReLU(),
            head=nn.Linear(500, classes),
        )
    )


@architecture("vgg16")
def vgg16(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Module:
    """Thirteen convolutions with batch normalisation, and three dense layers.

    Each of the five stages ends by halving the image, unless a side is down to one pixel.
    """
    channels, height, width = image_shape("vgg16", input_shape)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        standardise=standardiser(input_shape, mean, std)
    )
    for stage, (filters, depth) in enumerate(VGG_STAGES, 1):
        for index in range(1, depth + 1):
            layers[f"conv{stage}_{index}"] = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
            layers[f"norm{stage}_{index}"] = nn.BatchNorm2d(filters)
            layers[f"act{stage}_{index}"] = nn.LeakyReLU()
            channels = filters
        if min(height, width) > 1:
            layers[f"pool{stage}"] = nn.MaxPool2d(2)
            height, width = height // 2, width // 2
    layers.update(
        flatten=nn.Flatten(),
        dense1=nn.Linear(channels * height * width, 512),
        act6=nn.LeakyReLU(),
        dense2=nn.Linear(512, 512),
        act7=nn.LeakyReLU(),
        dropout=nn.Dropout(0.2),
        head=nn.Linear(512, classes),
    )
    return _network(layers)


def _network(layers: OrderedDict[str, nn.Module]) -> nn.Module:
    """Start at He's scale: from PyTorch's smaller one, a truncated network barely learns at first.

    Layers before a batch normalisation have no bias, and their scale does not matter.
    """
    for name, layer in layers.items():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None and name != "head":
            nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layers)
