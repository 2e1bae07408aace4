"""Sums, scalings and BatchNorm."""

import math

import torch
from torch import Tensor

from margrave.graph.maps import Dense, Scale
from margrave.graph.operators import Add, Affine
from margrave.graph.rounding import length
from margrave.graph.rules.calls import Call, rule
from margrave.graph.signals import Builder, Refusal, Signal, constant, for_one_example, owners


def affine(
    graph: Builder,
    signal: Signal,
    factor: Tensor | float = 1.0,
    shift: Tensor | float = 0.0,
    drift: int = 0,
) -> Signal:
    """Return ``signal * factor + shift``, with broadcasting."""
    factor, shift = constant(factor).double(), constant(shift).double()
    labels = signal.labels.expand(torch.broadcast_shapes(signal.shape, factor.shape, shift.shape))
    if (factor == 1).all() and not shift.any() and not drift:
        return Signal(labels)
    second = owners(labels)
    factors, bias = for_one_example(factor, second), for_one_example(shift, second)
    scale = Scale(factors[0].clone() if (factors == factors[0]).all() else factors, len(factors))
    op = Affine(scale, bias if bias.any() else None, length(bias), drift)
    return graph.apply(op, labels, second)


@rule("add")
def add(call: Call) -> Signal:
    """Return ``left + weight * right``."""
    graph, weight = call.graph, call["alpha"] * (1 if call.name == "add" else -1)
    left, right = call["self"], call["other"]
    if call.name == "rsub":
        left, right = right, left
    if not isinstance(right, Signal):
        shift = constant(right).double() * weight
        return affine(graph, left, shift=shift, drift=abs(weight) != 1)
    if not isinstance(left, Signal):
        return affine(graph, right, weight, left)
    both = torch.broadcast_tensors(left.labels, affine(graph, right, weight).labels)
    second = owners(torch.stack(both, -1), 1)
    return graph.write(graph.add(Add(), *(graph.read(each, second) for each in both)), second)


@rule("negation")
def negate(call: Call) -> Signal:
    return affine(call.graph, call.signal, -1.0)


@rule("multiply")
def multiply(call: Call) -> Signal:
    left, right = call["self"], call["other"]
    if isinstance(left, Signal) and isinstance(right, Signal):
        raise Refusal("multiplies two values that depend on the input; use a fixed scale")
    signal, factor = (left, right) if isinstance(left, Signal) else (right, left)
    return affine(call.graph, signal, factor)


@rule("divide")
def divide(call: Call) -> Signal:
    if isinstance(call["other"], Signal):
        raise Refusal("divides by a value that depends on the input; use a fixed scale")
    if call.get("rounding_mode"):
        raise Refusal("rounds a quotient, so it can jump")
    return affine(call.graph, call.signal, 1 / constant(call["other"]).double(), drift=1)


@rule("batch_norm")
def batch_norm(call: Call) -> Signal | tuple[Signal | None, ...]:
    if call.get("training") or call.get("running_mean") is None:
        raise Refusal(
            "normalises by the statistics of its own input; use BatchNorm with running statistics"
        )
    signal = call.signal
    mean, variance, weight, bias = (
        constant(call.get(key, default)).double().view(-1, *[1] * (signal.ndim - 2))
        for key, default in (("running_mean", 0), ("running_var", 1), ("weight", 1), ("bias", 0))
    )
    factor = weight / (variance + call.get("eps", call.get("epsilon"))).sqrt()
    result = affine(call.graph, affine(call.graph, signal, shift=-mean), factor, bias, drift=4)
    return result if call.name == "batch_norm" else (result, None, None, None, None)


def reduced_last(call: Call) -> tuple[Tensor, tuple[int, ...]]:
    """Return the labels with the axes to reduce merged into a last one, and the result's shape."""
    labels, dim = call.signal.labels, call.get("dim", [])
    chosen = [dim] if isinstance(dim, int) else dim or range(labels.ndim)
    axes = sorted({axis % labels.ndim for axis in chosen})
    kept = [axis for axis in range(labels.ndim) if axis not in axes]
    sides = [labels.shape[axis] for axis in kept]
    rows = labels.permute(*kept, *axes).reshape(*sides, -1)
    if call.get("keepdim"):
        sides = [1 if axis in axes else side for axis, side in enumerate(labels.shape)]
    return rows, tuple(sides)


@rule("sum")
def reduce(call: Call) -> Signal:
    rows, shape = reduced_last(call)
    second, width = owners(rows, 1), rows.shape[-1]
    weight = torch.full((1, 1, width), 1 / width if call.name == "mean" else 1, dtype=torch.float64)
    op = Affine(Dense(weight, math.prod(shape) // 2), drift=1)
    return Signal(call.graph.apply(op, rows, second).labels.view(shape))
