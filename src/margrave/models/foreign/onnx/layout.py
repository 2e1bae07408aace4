"""ONNX operators that make tensors or move their entries about."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import TYPES, Flag, expect, operator, refuse_if, torch_type
from margrave.models.foreign.onnx.windows import torch_order

BlockOrder = Literal["DCR", "CRD"]
# This and ``saturate`` concern only floats of 8 bits, which are refused.
RoundMode = Literal["up", "down", "nearest"]


@operator("Reshape")
def reshape(x: Tensor, shape: list[int], allowzero: Flag = 0) -> Tensor:
    copies = [isinstance(side, int) and side == 0 and not allowzero for side in shape]
    return x.reshape([x.shape[at] if copies[at] else side for at, side in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Transpose")
def transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@operator("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    # A file made for a batch of one stores its class token so, and must serve any batch.
    batches = [part.shape[0] for part in parts if part.shape[0] != 1]
    if axis % parts[0].ndim and 0 < len(batches) < len(parts):
        parts = tuple(part.expand(batches[0], *part.shape[1:]) for part in parts)
    return torch.cat(parts, axis)


@operator("Split")
def split(
    x: Tensor, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> Sequence[Tensor]:
    expect("num_outputs", num_outputs, 0, outputs)
    return x.split(split, axis) if split else x.chunk(outputs, axis)


@operator("Slice")
def slice_(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        before = (slice(None),) * (axis % x.ndim)
        if step < 0:
            # Going backwards from before the first entry, ONNX takes it and Python does not.
            start = max(start, -x.shape[axis])
        if step < 0 and isinstance(x, Tensor):
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = x[(*before, slice(start, end, step))]
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Any = 0,
    axes: list[int] | None = None,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    every = [0] * (2 * x.ndim)
    for at, axis in enumerate(axes or range(x.ndim)):
        every[axis % x.ndim :: x.ndim] = pads[at :: len(pads) // 2]
    if mode == "constant":
        amounts = torch_order(every)
        while len(amounts) > 2 and amounts[-2:] == [0, 0]:
            amounts = amounts[:-2]
        return F.pad(x, amounts, value=value[0] if isinstance(value, list) else value)
    refuse_if(min(every) < 0, f"negative padding with mode={mode}")
    for axis in range(x.ndim):
        if any(ends := every[axis :: x.ndim]):
            x = x.index_select(axis, _padded_places(x.shape[axis], ends, mode, x.device))
    return x


def _padded_places(length: int, ends: list[int], mode: str, device: torch.device) -> Tensor:
    places = torch.arange(-ends[0], length + ends[1], device=device)
    if mode == "wrap":
        return places % length
    if mode == "edge" or length == 1:
        return places.clamp(0, length - 1)
    return length - 1 - (places % (2 * length - 2) - (length - 1)).abs()


@operator("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Trilu")
def triangle(x: Tensor, k: int = 0, upper: Flag = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    by_channel = F.pixel_unshuffle(x, blocksize)
    return by_channel if mode == "CRD" else _swap_groups(by_channel, x.shape[1])


@operator("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    return F.pixel_shuffle(x if mode == "CRD" else _swap_groups(x, blocksize**2), blocksize)


def _swap_groups(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@operator("Cast")
def cast(x: Tensor, to: int, saturate: Flag = 1, round_mode: RoundMode = "up") -> Tensor:
    expect("to", to, *TYPES)
    return x.to(getattr(torch, TYPES[to]))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, saturate: Flag = 1, round_mode: RoundMode = "up") -> Tensor:
    return x.to(like.dtype)


@operator("ConstantOfShape")
def constant_of_shape(
    shape: list[int], value: np.ndarray | None = None, *, device: torch.device
) -> Tensor:
    value = np.zeros((), np.float32) if value is None else value
    entry = torch.full((), value.item(), dtype=torch_type(value.dtype), device=device)
    return entry.expand(shape)


@operator("Range")
def range_(
    start: float,
    limit: float,
    delta: float,
    stash_type: Literal[1] = 1,
    *,
    input_type: torch.dtype,
    device: torch.device,
) -> Tensor:
    is_empty = limit < start if delta > 0 else limit > start
    return torch.arange(start, start if is_empty else limit, delta, dtype=input_type, device=device)
