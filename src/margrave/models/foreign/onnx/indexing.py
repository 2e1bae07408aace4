"""ONNX operators that read or write at positions which a tensor gives."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from margrave.models.foreign.onnx.table import Operand, operator, refuse_if

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_the_start(indices: Tensor, length: int) -> Tensor:
    """Turn positions that count from the end into ones that ``gather`` and ``scatter`` take."""
    return torch.where(indices < 0, indices + length, indices).long()


def _grid(shape: torch.Size, axis: int, device: torch.device) -> Tensor:
    """Return each entry's own position along ``axis``, to be broadcast to ``shape``."""
    return torch.arange(shape[axis], device=device).view(-1, *[1] * (len(shape) - axis - 1))


@operator("Gather")
def gather(x: Tensor, indices: Operand, axis: int = 0) -> Tensor:
    before: list[Any] = [slice(None)] * (axis % x.ndim)
    if isinstance(indices, Tensor) and indices.ndim == 0:
        # As an index, a tensor without axes would be read by the host.
        return x[(*before, indices[None])].squeeze(axis)
    return x[(*before, indices)]  # type: ignore[index]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_the_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    own = [_grid(indices.shape[:-1], axis, x.device) for axis in range(batch_dims)]
    return x[(*own, *indices.unbind(-1))]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices = _from_the_start(indices, x.shape[axis])
    refuse_if(reduction == "mean" and not x.is_floating_point(), "a mean of whole numbers")
    if reduction != "none":
        return x.scatter_reduce(axis, indices, updates, TORCH_REDUCTIONS[reduction])
    places = [_grid(indices.shape, each, x.device) for each in range(x.ndim)]
    places[axis] = indices
    return x.index_put(tuple(places), updates)


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, reduction: Reduction = "none"
) -> Tensor:
    places = indices.unbind(-1)
    if reduction == "none":
        return x.index_put(places, updates)
    indexed, rest = x.shape[: len(places)], x.shape[len(places) :]
    rows = torch.arange(math.prod(indexed), device=x.device).view(indexed)[places].reshape(-1, 1)
    table, updates = (each.reshape(-1, math.prod(rest)) for each in (x, updates))
    return scatter_elements(table, rows.expand_as(updates), updates, 0, reduction).reshape(x.shape)


@operator("OneHot")
def one_hot(indices: Tensor, depth: list[float] | float, values: Tensor, axis: int = -1) -> Tensor:
    count = int(depth[0] if isinstance(depth, list) else depth)
    hot = _from_the_start(indices.long(), count)[..., None] == torch.arange(
        count, device=indices.device
    )
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)
