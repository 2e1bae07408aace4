"""Networks built to be certified: BRONet, LiResNet and LipConvNet."""

import math
from collections import OrderedDict
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from margrave import layers
from margrave.models.inputs import Statistic, image_shape, standardiser
from margrave.models.registry import architecture

Size = Literal["tiny", "small", "medium", "large"]

EvenWidth = Annotated[int, Field(gt=0, multiple_of=2)]  # MaxMin sorts channels in pairs.

# Width, depth, dense width and dense depth. "large" is the paper's BRONet-L; the rest are ours.
SIZES = {
    "tiny": (32, 2, 256, 2),
    "small": (128, 4, 512, 2),
    "medium": (512, 6, 2048, 4),
    "large": (512, 12, 2048, 8),
}


@architecture("bronet")
def bronet(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    size: Size = "tiny",
    width: EvenWidth | None = None,
    depth: NonNegativeInt | None = None,
    dense_width: EvenWidth | None = None,
    dense_depth: NonNegativeInt | None = None,
    layer: str = "bro",
    dense_layer: str | None = None,
    rank_ratio: float = 0.5,
    boundary: Literal["crop", "circular", "keep"] = "crop",
    stem: Literal["free", "orthogonal", "none"] | None = None,
    stem_stride: PositiveInt | None = None,
    free_depth: NonNegativeInt = 0,
    neck: Literal["patch", "pool"] = "patch",
    neck_stride: PositiveInt | None = None,
    neck_width: PositiveInt | None = None,
    mean: Statistic = 0.5,
    std: Statistic = 1.0,
) -> nn.Sequential:
    """Build a BRONet (Lai et al., ICML 2025): stem, backbone, neck, dense stack and head.

    ``size`` fills in the widths and depths that are not given. ``layer`` is the backbone's
    family. With ``stem="none"``, and for inputs that are not images, there is only the dense
    stack, and ``layer`` is its family. ``free_depth`` LiResNet blocks precede the backbone.

    It maps raw inputs ``(batch, *input_shape)`` to logits ``(batch, classes)``.

    >>> import torch
    >>> bronet((1, 8, 8), 10)(torch.rand(2, 1, 8, 8)).shape
    torch.Size([2, 10])
    """
    given = (width, depth, dense_width, dense_depth)
    width, depth, dense_width, dense_depth = (
        preset if value is None else value for value, preset in zip(given, SIZES[size], strict=True)
    )
    tiny, has_backbone = size == "tiny", len(input_shape) == 3 and stem != "none"
    dense_layer = dense_layer or ("cholesky" if has_backbone else layer)
    neck_layer: Literal["bro", "cholesky"] = "bro" if dense_layer == "bro" else "cholesky"

    parts: dict[str, nn.Module] = {"standardise": standardiser(input_shape, mean, std)}
    features = math.prod(input_shape)
    if has_backbone:
        channels, *sides = input_shape
        stem_stride = stem_stride or (max(2, math.ceil(max(sides) / 8)) if tiny else 2)
        orthogonal_stem = stem == "orthogonal" if stem else tiny
        parts["stem"] = _stem(channels, width, stem_stride, orthogonal=orthogonal_stem)
        options = {"rank_ratio": rank_ratio, "boundary": boundary} if layer == "bro" else {}
        blocks = _blocks("liresnet", width, free_depth, {}) + _blocks(layer, width, depth, options)
        parts["backbone"] = nn.Sequential(*blocks)
        growth = 2 * depth if options.get("boundary") == "keep" else 0
        # Only a free stem over disjoint patches drops the pixels that fill no patch.
        rounded = math.ceil if orthogonal_stem or stem_stride <= 2 else math.floor
        sides = [rounded(side / stem_stride) + growth for side in sides]
        neck_stride = neck_stride or (2 if tiny else 4)
        if neck == "pool":
            parts["neck"] = layers.L2Pool2d(neck_stride)
            features = width * math.prod(side // neck_stride for side in sides)
        else:
            neck_width = neck_width or width
            parts["neck"] = layers.PatchConv2d(
                width, neck_width, neck_stride, bias=False, layer=neck_layer
            )
            features = neck_width * math.prod(math.ceil(side / neck_stride) for side in sides)

    dense = [nn.Flatten(), layers.linear(neck_layer, features, dense_width), layers.MaxMin()]
    options = {"rank_ratio": rank_ratio} if dense_layer == "bro" else {}
    for _ in range(dense_depth):
        square = layers.linear(dense_layer, dense_width, dense_width, depth=dense_depth, **options)
        dense += [square, layers.MaxMin()]
    parts["dense"] = nn.Sequential(*dense)
    parts["head"] = layers.NormalisedLinear(dense_width, classes)
    return nn.Sequential(OrderedDict(parts))


@architecture("liresnet")
def liresnet(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    size: Size = "tiny",
    width: EvenWidth | None = None,
    depth: NonNegativeInt | None = None,
    layer: str = "liresnet",
) -> nn.Sequential:
    """Build a LiResNet (Hu et al., ICLR 2024): a BRONet whose stem and backbone are free."""
    return bronet(
        input_shape, classes, size=size, width=width, depth=depth, layer=layer, stem="free"
    )


@architecture("lipconvnet")
def lipconvnet(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    depth: Annotated[int, Field(gt=0, multiple_of=5)] = 10,
    width: EvenWidth = 32,
    layer: str = "bro",
    rank_ratio: float = 0.125,
    mean: Statistic = 0.5,
    std: Statistic = 1.0,
) -> nn.Sequential:
    """Build a LipConvNet (Singla and Feizi, ICML 2021): five stages that halve the image."""
    channels, *sides = image_shape("lipconvnet", input_shape)
    body: list[nn.Module] = []
    for stage in range(5):
        stage_width = width * 2**stage
        for _ in range(depth // 5 - 1):
            ranked: dict[str, Any] = (
                {"rank_ratio": rank_ratio} if layer == "bro" and channels == stage_width else {}
            )
            body += [layers.conv2d(layer, channels, stage_width, **ranked), layers.MaxMin()]
            channels = stage_width
        halving = layers.conv2d(layer, channels, 2 * stage_width, 3 if stage < 4 else 1, 2)
        body += [halving, layers.MaxMin()]
        channels = 2 * stage_width
    features = channels * math.prod(math.ceil(side / 32) for side in sides)
    parts = OrderedDict(
        standardise=standardiser(input_shape, mean, std),
        body=nn.Sequential(*body, nn.Flatten()),
        head=layers.NormalisedLinear(features, classes),
    )
    return nn.Sequential(parts)


def _stem(channels: int, width: int, stride: int, *, orthogonal: bool) -> nn.Module:
    if orthogonal:
        return nn.Sequential(layers.PatchConv2d(channels, width, stride), layers.MaxMin())
    free = nn.Conv2d(channels, width, *((5, stride, 2) if stride <= 2 else (stride, stride, 0)))
    nn.init.orthogonal_(free.weight)
    return nn.Sequential(free, layers.MaxMin())


def _blocks(family: str, width: int, depth: int, options: dict[str, Any]) -> list[nn.Module]:
    # SLL's bias sits inside its ReLU, so centring cannot stand in for it.
    options = {"bias": family == "sll", "depth": depth, **options}
    return [
        nn.Sequential(
            layers.conv2d(family, width, width, **options),
            layers.BatchCentring(width),
            layers.MaxMin(),
        )
        for _ in range(depth)
    ]
