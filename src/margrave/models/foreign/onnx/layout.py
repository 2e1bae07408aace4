"""ONNX operators that move entries about, and their twins for arithmetic on sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import expect, operator
from margrave.models.foreign.onnx.windows import torch_order

# By their numbers in onnx.TensorProto.
FLOAT_TYPES = {1: torch.float32, 10: torch.float16, 11: torch.float64}
OTHER_TYPES = {6: torch.int32, 7: torch.int64, 9: torch.bool}


@operator("Reshape")
def reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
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
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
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
        if step < 0 and isinstance(x, Tensor):
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = x[(*before, slice(start, end, step))]
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor | float, axis: int = 0) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), indices)]  # type: ignore[index]


@operator("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: Any = 0.0,
    axes: list[int] | None = None,
    mode: str = "constant",
) -> Tensor:
    every = [0] * (2 * x.ndim)
    for at, axis in enumerate(axes or range(x.ndim)):
        every[axis % x.ndim :: x.ndim] = pads[at :: len(pads) // 2]
    amounts = torch_order(every)
    if mode == "constant":
        while len(amounts) > 2 and amounts[-2:] == [0, 0]:
            amounts = amounts[:-2]
        return F.pad(x, amounts, value=value[0] if isinstance(value, list) else value)
    expect("pads of batch and channels", amounts[-4:], [0] * 4)
    modes = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    return F.pad(x, amounts[:-4], modes[mode])


@operator("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    by_channel = F.pixel_unshuffle(x, blocksize)
    return by_channel if mode == "CRD" else _swap_groups(by_channel, x.shape[1])


@operator("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    return F.pixel_shuffle(x if mode == "CRD" else _swap_groups(x, blocksize**2), blocksize)


def _swap_groups(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@operator("Cast")
def cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    expect("to", to, *FLOAT_TYPES, *OTHER_TYPES)
    return x.to((FLOAT_TYPES | OTHER_TYPES)[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, saturate: int = 1) -> Tensor:
    return x.to(like.dtype)


@operator("ConstantOfShape")
def constant_of_shape(shape: list[int], value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


@operator("Range")
def range_(start: float, limit: float, delta: float) -> Tensor:
    return torch.arange(start, limit, delta)


@operator("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.fromiter(x.shape[start:end], object)


# Sizes stay out of tensors, in NumPy arrays of objects, so that torch.export keeps a symbolic
# batch size. These twins take such arrays for all inputs.
ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": lambda x, to, saturate=1: x,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value: np.full(shape.tolist(), value.item(), object),
    "Div": np.floor_divide,
    "Equal": np.equal,
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(int), axis),
    "Identity": lambda x: x,
    "Mod": lambda a, b, fmod=0: np.mod(a, b),
    "Mul": np.multiply,
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape.tolist()),
    "Shape": shape_of,
    "Slice": lambda x, *ends, **named: slice_(x, *(each.tolist() for each in ends), **named),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Sub": np.subtract,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Where": lambda condition, a, b: np.where(condition.astype(bool), a, b),
}
