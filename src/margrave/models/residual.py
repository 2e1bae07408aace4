"""ResNet-18 and WideResNet for small images. Each begins by standardising its inputs."""

from collections import OrderedDict
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.models.inputs import Statistic, image_shape, standardiser
from margrave.models.registry import architecture

Activation = Literal["relu", "leaky_relu", "softplus", "silu"]
ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "softplus": nn.Softplus,
    "silu": nn.SiLU,
}


def _convolution(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False)


def _head(width: int, classes: int) -> dict[str, nn.Module]:
    return {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "head": nn.Linear(width, classes),
    }


class BasicBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = _convolution(before, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = _convolution(width, width), nn.BatchNorm2d(width)
        self.shortcut = nn.Sequential()
        if before != width or stride != 1:
            self.shortcut.extend([_convolution(before, width, 1, stride), nn.BatchNorm2d(width)])

    def forward(self, inputs: Tensor) -> Tensor:
        branch = self.norm2(self.conv2(self.norm1(self.conv1(inputs)).relu()))
        return (branch + self.shortcut(inputs)).relu()


class PreActivationBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(before), _convolution(before, width, 3, stride)
        self.norm2, self.conv2 = nn.BatchNorm2d(width), _convolution(width, width)
        self.activation = ACTIVATIONS[activation]()
        reshapes = before != width or stride != 1
        self.shortcut = _convolution(before, width, 1, stride) if reshapes else None

    def forward(self, inputs: Tensor) -> Tensor:
        active = self.activation(self.norm1(inputs))
        branch = self.conv2(self.activation(self.norm2(self.conv1(active))))
        return branch + (inputs if self.shortcut is None else self.shortcut(active))


@architecture("resnet18")
def resnet18(
    input_shape: tuple[int, ...], classes: int, *, mean: Statistic = 0.0, std: Statistic = 1.0
) -> nn.Module:
    """ResNet-18 (He et al., 2016) with the 3 × 3 stem that is usual on CIFAR."""
    channels, _, _ = image_shape("resnet18", input_shape)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        standardise=standardiser(input_shape, mean, std),
        stem=_convolution(channels, 64),
        norm=nn.BatchNorm2d(64),
        activation=nn.ReLU(),
    )
    before = 64
    for stage, (width, stride) in enumerate(((64, 1), (128, 2), (256, 2), (512, 2)), 1):
        blocks = BasicBlock(before, width, stride), BasicBlock(width, width, 1)
        layers[f"stage{stage}"], before = nn.Sequential(*blocks), width
    return nn.Sequential(layers | _head(before, classes))


@architecture("wide-resnet")
def wide_resnet(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    depth: int = 34,
    width: PositiveInt = 10,
    activation: Activation = "relu",
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Module:
    """WRN-``depth``-``width`` (Zagoruyko and Komodakis, 2016), with (depth - 4) / 6 blocks a stage.

    What some papers call WRN-32-10 is the network with ``depth=34``.
    """
    channels, _, _ = image_shape("wide-resnet", input_shape)
    if depth < 10 or depth % 6 != 4:
        raise InputError(f"wide-resnet needs a depth of 10, 16, 22, 28, 34, ...; got {depth}.")
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        standardise=standardiser(input_shape, mean, std), stem=_convolution(channels, 16)
    )
    before = 16
    for stage, (filters, stride) in enumerate(((16, 1), (32, 2), (64, 2)), 1):
        layers[f"stage{stage}"] = blocks = nn.Sequential()
        for step in [stride] + [1] * (depth // 6 - 1):
            blocks.append(PreActivationBlock(before, filters * width, step, activation))
            before = filters * width
    layers.update(norm=nn.BatchNorm2d(before), activation=ACTIVATIONS[activation]())
    model = nn.Sequential(layers | _head(before, classes))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return model
