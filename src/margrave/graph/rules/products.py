"""Matrix products and convolutions with fixed weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.core.tensors import per_axis
from margrave.graph.convolutions import Convolution
from margrave.graph.fourier import centred
from margrave.graph.maps import Dense, Fourier
from margrave.graph.operators import Affine
from margrave.graph.rules.arithmetic import affine
from margrave.graph.rules.calls import Call, rule
from margrave.graph.signals import Builder, Refusal, Signal, constant, for_one_example, owners

ATTENTION = (
    "multiplies two matrices that depend on the input, as attention does: the slope of attention "
    "has no limit; use `margrave audit` for this model"
)


def _rows_times(graph: Builder, signal: Signal, weight: Tensor) -> Signal:
    """Return ``signal @ weight.mT``, where the leading axes of ``weight`` broadcast."""
    *stack, m, k = weight.shape
    labels = signal.labels
    if stack:
        labels = labels.expand(*torch.broadcast_shapes(labels.shape[:-2], stack), -1, -1)
    second = owners(labels, 1)
    matrices = weight.reshape(-1, m, k)
    which = torch.arange(len(matrices)).view(*stack, 1) if stack else torch.tensor(0)
    if stack and len(matrices) > 1:
        # A matrix that was expanded along the batch axis is the same matrix for both examples.
        spread = which.expand(second.shape)
        ours, theirs = spread[~second], spread[second]
        if not torch.equal(ours, theirs) and len(ours) == len(theirs):
            pairs = torch.stack([ours, theirs]).unique(dim=1)
            if torch.equal(matrices[pairs[0]], matrices[pairs[1]]):
                which = spread.masked_scatter(second, ours)
    used = for_one_example(which, second)
    order, chosen = used.argsort(stable=True), used.unique()
    if len(chosen) < len(matrices):
        matrices = matrices[chosen]
    if not (used[order].view(len(chosen), -1) == chosen[:, None]).all():
        raise Refusal("applies its matrices to unequal numbers of rows")
    grouped = torch.stack([labels[~second][order], labels[second][order]])
    source = graph.read(grouped, torch.tensor([False, True]))
    node = graph.add(Affine(Dense(matrices, len(used) // len(chosen))), source)
    rows = graph.batch_first(node, (len(used), m)).labels[:, order.argsort()]
    result = torch.empty(*second.shape, m, dtype=torch.long)
    result[~second], result[second] = rows
    return Signal(result)


def matrix_product(graph: Builder, left: Any, right: Any) -> Signal:
    if isinstance(left, Signal) and isinstance(right, Signal):
        raise Refusal(ATTENTION)
    signal, weight = (left, right) if isinstance(left, Signal) else (right, left)
    if signal.ndim < 2:
        raise Refusal("mixes the examples of a batch; treat each example alone")
    if signal is right:
        signal = Signal(signal.labels.mT)
    if weight.ndim == 1:
        return Signal(_rows_times(graph, signal, constant(weight)[None]).labels[..., 0])
    if isinstance(left, Signal):
        return _rows_times(graph, signal, constant(weight.mT))
    return Signal(_rows_times(graph, signal, constant(weight)).labels.mT)


@rule("linear")
def linear(call: Call) -> Signal:
    signal, weight = call.signal, call["weight"]
    result = matrix_product(call.graph, signal, weight.T if weight.ndim == 2 else weight)
    return affine(call.graph, result, shift=call.get("bias", 0.0))


@rule("matmul", "addmm", "bmm")
def matmul(call: Call) -> Signal:
    operands = list(call.arguments.values())
    if call.name not in ("addmm", "baddbmm"):
        return matrix_product(call.graph, *operands[:2])
    if isinstance(operands[0], Signal):
        raise Refusal(f"{call.name} adds to a value that depends on the input; use + and @")
    shift = constant(operands[0]).double() * call["beta"]
    product = matrix_product(call.graph, *operands[1:3])
    return affine(call.graph, product, call["alpha"], shift, drift=1)


def _period(labels: Tensor, axis: int) -> int:
    """Return the shortest period of the labels along ``axis``; circular padding leaves one."""
    size = labels.shape[axis]
    lines = labels.movedim(axis, 0).flatten(1)
    for period in (lines[:, 0] == lines[0, 0]).nonzero()[1:, 0].tolist():
        if lines[0, 0] > 0 and torch.equal(lines[period:], lines[:-period]):
            return period
    return size


@rule("convolution")
def convolve(call: Call) -> Signal:
    signal, weight = call.signal, constant(call["weight"])
    own_axes = weight.ndim - 2
    axes = max(own_axes, 2)
    transposed = call.get("transposed", "transpose" in call.name)
    labels = signal.labels if own_axes > 1 else signal.labels.unsqueeze(-2)
    weight = weight if own_axes > 1 else weight.unsqueeze(2)

    def setting(key: str, neutral: int) -> Any:
        value = call.get(key, 0)
        return (neutral, *per_axis(0 if isinstance(value, str) else value, own_axes))[-axes:]

    def lengthened(labels: Tensor, amounts: list[int]) -> Tensor:
        return F.pad(labels, [side for amount in reversed(amounts) for side in (0, amount)])

    stride, dilation, padding = setting("stride", 1), setting("dilation", 1), setting("padding", 0)
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if call["padding"] == "same":
        labels, padding = lengthened(labels, [r % 2 for r in reach]), tuple(r // 2 for r in reach)
    second = owners(labels, axes + 1)
    geometry = (stride, padding, dilation, call["groups"], second.numel() // 2)
    given = tuple(labels.shape[-axes:])
    each_axis = list(zip(given, stride, padding, reach, setting("output_padding", 0), strict=True))
    if transposed:
        sides = tuple((n - 1) * s - 2 * p + r + 1 + extra for n, s, p, r, extra in each_axis)
        # Output padding of a stride or more makes room for inputs that are not there.
        labels = lengthened(labels, [extra // s for _, s, _, _, extra in each_axis])
        layer = Convolution(
            weight, sides, tuple(labels.shape[-axes:]), *geometry, (0,) * axes, True
        )
    else:
        sides = tuple((n + 2 * p - r - 1) // s + 1 for n, s, p, r, _ in each_axis)
        size = tuple(given[a] if padding[a] else _period(labels, a - axes) for a in range(axes))
        for axis, period in enumerate(size, -axes):
            labels = labels.narrow(axis, 0, period)
        wrap = tuple(n - period for n, period in zip(given, size, strict=True))
        layer = Convolution(weight, size, sides, *geometry, wrap)
    shape = (layer.channels[not transposed], *sides)
    output = call.graph.apply(Affine(layer), labels, second, shape)
    output = affine(call.graph, output, shift=constant(call.get("bias", 0.0)).view(-1, *[1] * axes))
    return output if own_axes > 1 else Signal(output.labels.squeeze(-2))


@rule("fourier")
def fourier(call: Call) -> Signal:
    labels = call.signal.labels
    _, matrices, padding = call.arguments.values()
    if padding < 0 or len(labels) != 2:
        raise Refusal("needs a batch of images and padding that is not negative")
    layer = Fourier(constant(matrices), centred(labels, padding), call.name.endswith("reflect"))
    shape = (layer.sizes[1] // math.prod(labels.shape[2:]), *labels.shape[2:])
    return call.graph.apply(Affine(layer), labels, owners(labels, 3), shape)
