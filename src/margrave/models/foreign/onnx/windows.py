"""ONNX operators that slide a window: convolution, pooling and resizing."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import expect, operator

Sides = list[int] | None


def torch_order(pads: Sequence[int]) -> list[int]:
    """ONNX lists all starts and then all ends; torch lists pairs from the last axis back."""
    axes = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(axes)) for end in (0, axes)]


def _pads(
    x: Tensor, kernel: Sequence[int], strides: Sides, dilations: Sides, pads: Sides, auto_pad: str
) -> list[int]:
    if not auto_pad.startswith("SAME"):
        return pads or [0] * (2 * len(kernel))
    ones = [1] * len(kernel)
    geometry = zip(x.shape[2:], kernel, strides or ones, dilations or ones, strict=True)
    totals = [max(0, (-(-n // s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in geometry]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if auto_pad == "SAME_UPPER" else more + less


def _is_even(pads: list[int], kernel: Sequence[int] | None = None) -> bool:
    """Tell whether torch can pad so itself: alike at both ends, by at most half a pool."""
    starts, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return starts == ends and all(2 * p <= k for p, k in zip(starts, kernel or (), strict=False))


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sides = None,
    group: int = 1,
    kernel_shape: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    axes = weight.ndim - 2
    pads = _pads(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if not _is_even(pads):
        x, pads = F.pad(x, torch_order(pads)), [0] * axes
    convolve = getattr(F, f"conv{axes}d")
    return convolve(x, weight, bias, strides or 1, pads[:axes], dilations or 1, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sides = None,
    group: int = 1,
    kernel_shape: Sides = None,
    output_padding: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    expect("auto_pad", auto_pad, "NOTSET", "VALID")
    axes = weight.ndim - 2
    pads = pads or [0] * (2 * axes)
    own = pads[:axes] if _is_even(pads) else 0
    convolve = getattr(F, f"conv_transpose{axes}d")
    full = convolve(x, weight, bias, strides or 1, own, output_padding or 0, group, dilations or 1)
    return full if _is_even(pads) else F.pad(full, [-pad for pad in torch_order(pads)])


@operator("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sides = None,
    pads: Sides = None,
    storage_order: int = 0,
    strides: Sides = None,
) -> Tensor:
    axes = len(kernel_shape)
    pads = _pads(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not _is_even(pads, kernel_shape):
        # A copy of the edge changes no maximum of adjacent pixels and, unlike -inf, is finite.
        expect("dilations with uneven pads", max(dilations or [1]), 1)
        x, pads = F.pad(x, torch_order(pads), "replicate"), [0] * axes
    pool = getattr(F, f"max_pool{axes}d")
    return pool(x, kernel_shape, strides or 1, pads[:axes], dilations or 1, bool(ceil_mode))


@operator("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    expect("dilations", max(dilations or [1]), 1)
    axes = len(kernel_shape)
    pads = _pads(x, kernel_shape, strides, None, pads, auto_pad)

    def pool(values: Tensor, padding: list[int] | int) -> Tensor:
        geometry = (kernel_shape, strides or 1, padding, bool(ceil_mode), bool(count_include_pad))
        return getattr(F, f"avg_pool{axes}d")(values, *geometry)

    if _is_even(pads, kernel_shape):
        return pool(x, pads[:axes])
    means = pool(F.pad(x, torch_order(pads)), 0)
    if count_include_pad:
        return means
    inside = x.new_ones((1, 1, *x.shape[2:]))
    return means / pool(F.pad(inside, torch_order(pads)), 0)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return getattr(F, f"max_pool{x.ndim - 2}d")(x, list(x.shape[2:]))


@operator("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Sides = None,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    expect("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    if sizes:
        target, factors = sizes[2:], None
    else:
        expect("scales", scales and scales[:2], [1, 1])
        target, factors = None, (scales or [])[2:]
    grid = coordinate_transformation_mode
    if mode == "nearest":
        expect("coordinates", (grid, nearest_mode), ("asymmetric", "floor"))
        return F.interpolate(x, target, factors)
    expect("coordinates", grid, "half_pixel", "pytorch_half_pixel", "align_corners")
    kind = "bicubic" if mode == "cubic" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
    if mode == "cubic":
        expect("cubic_coeff_a", cubic_coeff_a, -0.5 if antialias else -0.75)
    return F.interpolate(
        x, target, factors, kind, grid == "align_corners", antialias=bool(antialias)
    )


@operator("Upsample")
def upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    expect("mode", mode, "nearest")
    expect("scales", math.prod(scales[:2]), 1)
    return F.interpolate(x, scale_factor=scales[2:])
