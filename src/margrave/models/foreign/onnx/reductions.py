"""ONNX operators that reduce, rank or normalise along axes."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import OPERATORS, Flag, expect, operator

# Statistics are kept in float32 or, for float64 inputs, better.
StashType = Literal[1]


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: list[int] | None = None, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
    ) -> Tensor:
        given, x = x.dtype, x.float() if x.dtype == torch.float16 else x  # Sums would overflow.
        if not axes and (noop_with_empty_axes or x.ndim == 0):
            # Nothing is reduced, but ReduceL1, say, still takes absolute values.
            result = function(x.unsqueeze(-1), dim=[-1], keepdim=False)
        else:
            result = function(x, dim=axes or list(range(x.ndim)), keepdim=bool(keepdims))
        return result if result.dtype == given else result.to(given)

    return run


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted({axis % x.ndim for axis in dim}, reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _over_an_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        axis = 1 if axis is None else axis % x.ndim  # Before 13, all later axes count as one.
        if axis == x.ndim - 1:
            return function(x, -1)
        return function(x.flatten(axis), -1).reshape(x.shape)

    return run


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return run


OPERATORS |= {
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "Hardmax": _over_an_axis(_hardmax),
    "LogSoftmax": _over_an_axis(torch.log_softmax),
    "ReduceL1": _reduction(lambda x, **where: x.abs().sum(**where)),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceLogSum": _reduction(lambda x, **where: x.sum(**where).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, **where: x.square().sum(**where)),
    "Softmax": _over_an_axis(torch.softmax),
}


@operator("TopK")
def top_k(
    x: Tensor, k: list[int] | int, axis: int = -1, largest: Flag = 1, sorted: Literal[1] = 1
) -> tuple[Tensor, Tensor]:
    # Of equal values ONNX takes the first, which torch.topk does not promise.
    values, places = x.sort(dim=axis, descending=bool(largest), stable=True)
    count = k[0] if isinstance(k, list) else k
    return values.narrow(axis, 0, count), places.narrow(axis, 0, count)


@operator("CumSum")
def cumulative_sum(
    x: Tensor, axis: list[int] | int, exclusive: Flag = 0, reverse: Flag = 0
) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    x = x.flip(axis) if reverse else x
    if exclusive:
        zero, earlier = torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)
        x = torch.cat([zero, earlier], axis)
    sums = x.cumsum(axis, dtype=x.dtype)
    return sums.flip(axis) if reverse else sums


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
    is_test: Flag = 0,
    *,
    opset: int,
    outputs: int,
) -> Tensor:
    # Older opsets have two other ways to ask for the statistics of the batch.
    expect("outputs", outputs, 1)
    if opset < 7:
        expect("is_test", is_test, 1)
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Tensor:
    # Opset 18 has a scale and a bias for each group, and 21 for each channel.
    scale, bias = (
        each[:, None].expand(-1, x.shape[1] // len(each)).flatten() for each in (scale, bias)
    )
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Tensor:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    scaled = F.layer_norm(x, shape, eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: StashType = 1
) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@operator("LpNormalization")
def lp_norm(x: Tensor, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    length = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / length.where(length > 0, 1)


@operator("LRN")
def lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    expect("size % 2", size % 2, 1)
    return F.local_response_norm(x, size, alpha, beta, bias)
