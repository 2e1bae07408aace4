"""ONNX's Resize: along each axis a choice of pixels, or a matrix of weights."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import Flag, expect, operator, refuse_if

Grid = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
TORCH_MODES = {("linear", 3): "linear", ("linear", 4): "bilinear", ("linear", 5): "trilinear"}
TORCH_MODES |= {("cubic", 4): "bicubic"}
TORCH_GRIDS = ("half_pixel", "pytorch_half_pixel", "align_corners")
TORCH_CUBIC = -0.75
# This near the middle between two pixels, onnxruntime takes a rounded position for a tie.
TIE = 1e-6


@dataclass(frozen=True)
class Stretch:
    """``before`` pixels become ``after``. The scale is their ratio, unless that was rounded."""

    before: int
    after: int
    scale: float

    def centres(self, grid: str, device: torch.device) -> Tensor:
        """Return where each new pixel lies among the old ones, in float32 as runtimes have it."""
        new = torch.arange(self.after, dtype=torch.float32, device=device)
        if self.after == 1 and grid in ("align_corners", "pytorch_half_pixel"):
            return new
        # A GPU would multiply by the inverse of a plain number, which moves exact ties.
        if grid == "align_corners":
            return new * (self.before - 1) / new.new_full((), self.after - 1)
        scale = new.new_full((), self.scale)
        if grid == "asymmetric":
            return new / scale
        centres = (new + 0.5) / scale
        if grid == "half_pixel_symmetric":
            centres = centres + (self.before - self.after / self.scale) / 2
        return centres if grid == "tf_half_pixel_for_nn" else centres - 0.5


@operator("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    antialias: Flag = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Grid = "half_pixel",
    cubic_coeff_a: float = TORCH_CUBIC,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    *,
    opset: int,
) -> Tensor:
    """``roi`` and ``extrapolation_value`` concern only tf_crop_and_resize, which is refused."""
    if opset < 11:
        return upsample(x, roi or [], mode)  # type: ignore[arg-type]  # The scales came second.
    grid = coordinate_transformation_mode
    stretches = _stretches(x, axes, scales, sizes, keep_aspect_ratio_policy)
    if mode == "nearest":
        refuse_if(antialias, "antialias with mode=nearest")
        for axis, stretch in stretches.items():
            places = _nearest(stretch.centres(grid, x.device), nearest_mode)
            x = x.index_select(axis, places.clamp(0, stretch.before - 1).long())
        return x
    expect("type", x.dtype, torch.float16, torch.float32, torch.float64)
    plain = not antialias and not exclude_outside
    plain = plain and (mode == "linear" or cubic_coeff_a == TORCH_CUBIC)
    if plain and grid in TORCH_GRIDS and (mode, x.ndim) in TORCH_MODES and _suit_torch(stretches):
        sides = [stretches[a].after if a in stretches else x.shape[a] for a in range(2, x.ndim)]
        return F.interpolate(x, sides, None, TORCH_MODES[mode, x.ndim], grid == "align_corners")
    for axis, stretch in stretches.items():
        cubic = cubic_coeff_a if mode == "cubic" else None
        weights = _weights(stretch, stretch.centres(grid, x.device), cubic, antialias)
        matrix = _within(weights, stretch.before, exclude_outside).to(x.dtype)
        x = F.linear(x.movedim(axis, -1), matrix).movedim(-1, axis)
    return x


@operator("Upsample")
def upsample(
    x: Tensor, scales: list[float], mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    expect("mode", mode, "nearest", "linear")
    if mode == "nearest":  # These opsets do not say which pixel is nearest when shrinking.
        refuse_if(min(scales) < 1, "a scale below 1 before opset 11")
    return resize(
        x,
        scales=scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode,
        nearest_mode="floor",
        opset=11,
    )


def _stretches(
    x: Tensor,
    axes: list[int] | None,
    scales: list[float] | None,
    sizes: list[int] | None,
    policy: str,
) -> dict[int, Stretch]:
    """Return the axes that change, and how."""
    expect("the number of scales and sizes given", bool(scales) + bool(sizes), 1)
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    if scales:
        changed = {axis: scale for axis, scale in zip(axes, scales, strict=True) if scale != 1}
        return {
            axis: Stretch(x.shape[axis], int(np.float32(scale * x.shape[axis])), scale)
            for axis, scale in changed.items()
        }
    wanted = dict(zip(axes, sizes or (), strict=True))
    if policy == "stretch":
        return {
            axis: Stretch(x.shape[axis], size, size / x.shape[axis])
            for axis, size in wanted.items()
            if size != x.shape[axis]
        }
    choose = min if policy == "not_larger" else max
    scale = choose(size / x.shape[axis] for axis, size in wanted.items())
    return {a: Stretch(x.shape[a], math.floor(scale * x.shape[a] + 0.5), scale) for a in axes}


def _suit_torch(stretches: dict[int, Stretch]) -> bool:
    return all(
        axis >= 2 and each.after > 1 and math.isclose(each.scale * each.before, each.after)
        for axis, each in stretches.items()
    )


def _nearest(centres: Tensor, rounding: str) -> Tensor:
    if rounding in ("floor", "ceil"):
        return getattr(centres, rounding)()
    if rounding == "round_prefer_floor":
        return (centres.double() - 0.5 - TIE).ceil()
    return (centres.double() + 0.5 + TIE).floor()


def _weights(stretch: Stretch, centres: Tensor, cubic: float | None, antialias: int) -> Tensor:
    """Return the weight of each old pixel in each new one, with a margin on both sides."""
    width = 1 / min(stretch.scale, 1) if antialias else 1
    margin = math.ceil(2 * width + 1 / stretch.scale) + 1
    old = torch.arange(-margin, stretch.before + margin, device=centres.device)
    gap = (old - centres[:, None].double()).abs() / width
    if cubic is None:
        return (1 - gap).clamp(min=0)
    near = ((cubic + 2) * gap - (cubic + 3)) * gap**2 + 1
    far = cubic * (gap - 1) * (gap - 2) ** 2
    return torch.where(gap <= 1, near, far.where(gap < 2, 0))


def _within(weights: Tensor, length: int, exclude_outside: int) -> Tensor:
    """Drop the margins' weights, or give them to the edges; each row then sums to 1."""
    margin = (weights.shape[1] - length) // 2
    before, inside, after = weights.split([margin, length, margin], 1)
    if not exclude_outside:
        first = F.pad(before.sum(1, keepdim=True), (0, length - 1))
        inside = inside + first + F.pad(after.sum(1, keepdim=True), (length - 1, 0))
    return inside / inside.sum(1, keepdim=True)
