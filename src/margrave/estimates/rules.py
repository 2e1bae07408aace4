"""What a recorded call does to a change of its input: one rule for each family of operators."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.evaluation import evaluation_mode
from margrave.core.tensors import per_axis, per_example
from margrave.estimates.nodes import Linear, Node, Nonlinear, Number, gain
from margrave.estimates.recording import Call, Weights, varies
from margrave.graph.elementwise import clamp
from margrave.graph.operators import Softmax
from margrave.graph.signals import Refusal
from margrave.graph.table import OPERATORS, registering

RULES: dict[str, Callable[[Call, tuple[Node, ...]], Node]] = {}
rule = partial(registering, RULES)


def _only(inputs: tuple[Node, ...]) -> Node:
    if len(inputs) != 1:
        raise Refusal("combines two values that depend on the input; use a fixed factor")
    return inputs[0]


@rule("permutation", "selection", "negation", "sum", "resample", "matmul", "einsum")
def _repeated(call: Call, inputs: tuple[Node, ...]) -> Linear:
    """A linear call acts on a change as it does on its input."""

    def apply(weights: Weights, changes: Tensor) -> Tensor:
        return call.repeat(lambda each: changes if varies(each) else weights(each))

    isometry = OPERATORS[call.name].family == "permutation"
    return Linear((_only(inputs),), call.shape[1:], apply, isometry)


def _without_offset(affine: Callable[[Tensor], Tensor], changes: Tensor) -> Tensor:
    """Return ``affine(changes) - affine(0)``, at unit length so that no bias drowns a change."""
    lengths = changes.detach().flatten(1).norm(dim=1)
    lengths = lengths.where(lengths > 0, 1.0)
    units = changes / per_example(lengths, changes)
    outputs = affine(torch.cat([units, torch.zeros_like(units[:1])]))
    return (outputs[:-1] - outputs[-1:]) * per_example(lengths, outputs)


@rule("reshape")
def _reshaped(call: Call, inputs: tuple[Node, ...]) -> Node:
    shape = call.shape[1:]
    return Linear(inputs, shape, lambda _, changes: changes.reshape(-1, *shape), isometry=True)


@rule("identity")
def _unchanged(call: Call, inputs: tuple[Node, ...]) -> Node:
    return _only(inputs)


@rule("dropout")
def _dropout(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.argument(2, "training", call.kwargs.get("train")):
        raise Refusal("stays random in evaluation mode; pass training=self.training")
    return _only(inputs)


@rule("linear", "convolution")
def _weighted(call: Call, inputs: tuple[Node, ...]) -> Node:
    if len(call.args) > 2:
        return _repeated(replace(call, args=(*call.args[:2], None, *call.args[3:])), inputs)
    return _repeated(replace(call, kwargs=call.kwargs | {"bias": None}), inputs)


@rule("pad")
def _padded(call: Call, inputs: tuple[Node, ...]) -> Node:
    """The padding's own value, which may be -inf, does not change with the input."""
    kwargs = {key: value for key, value in call.kwargs.items() if key != "value"}
    return _repeated(
        replace(call, args=call.args[: 2 + (call.name == "pad")], kwargs=kwargs), inputs
    )


@rule("addmm")
def _affine(call: Call, inputs: tuple[Node, ...]) -> Node:
    node = _repeated(call, inputs)
    assert isinstance(node, Linear)
    return replace(node, apply=lambda w, x: _without_offset(lambda u: node.apply(w, u), x))


@rule("marked")
def _marked_module(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.name == "nonexpansive":
        return _nonexpansive(call, inputs)
    module: nn.Module = call.function  # type: ignore[assignment]

    def apply(_: Weights, changes: Tensor) -> Tensor:
        with evaluation_mode(module):
            return _without_offset(module.forward, changes)

    return Linear(inputs, call.shape[1:], apply)


@rule("batch_norm")
def _batch_norm(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.argument(5, "training"):
        raise Refusal("uses the batch's own statistics; set track_running_stats=True")
    # ATen's forms take their arguments in another order.
    variance, weight = (2, 3) if call.function is F.batch_norm else (4, 1)
    variance, weight = call.argument(variance, "running_var"), call.argument(weight, "weight")

    def apply(weights: Weights, changes: Tensor) -> Tensor:
        factor = (weights(variance) + call.argument(7, "eps", 1e-5)).rsqrt()
        if weight is not None:
            factor = factor * weights(weight)
        return changes * factor.view(-1, *[1] * (changes.ndim - 2))

    return Linear((_only(inputs),), call.shape[1:], apply)


@rule("add")
def _sum(call: Call, inputs: tuple[Node, ...]) -> Node:
    alpha = call.kwargs.get("alpha", 1)
    signs = (-alpha, 1) if call.name == "rsub" else (1, -alpha if "sub" in call.name else alpha)
    sides = (call.argument(0, "input"), call.argument(1, "other"))
    factors = [sign for sign, side in zip(signs, sides, strict=True) if varies(side)]
    shape = call.shape[1:]
    if factors == [1] and inputs[0].shape == shape:
        return inputs[0]

    def apply(_: Weights, *changes: Tensor) -> Tensor:
        terms = [x if sign == 1 else sign * x for sign, x in zip(factors, changes, strict=True)]
        return sum(terms[1:], terms[0]).expand(-1, *shape)

    return Linear(inputs, shape, apply)


@rule("multiply", "divide")
def _scaled(call: Call, inputs: tuple[Node, ...]) -> Node:
    source = _only(inputs)
    first, second = call.argument(0, "input"), call.argument(1, "other")
    divides = "div" in call.name
    if divides and (varies(second) or call.kwargs.get("rounding_mode")):
        raise Refusal("divides by a value that depends on the input, or rounds")

    def apply(weights: Weights, changes: Tensor) -> Tensor:
        factor = weights(second if varies(first) else first)
        if isinstance(factor, Tensor) and factor.ndim == changes.ndim:
            factor = factor[:1]  # It may have been expanded to the recorded batch.
        return changes / factor if divides else changes * factor

    return Linear((source,), call.shape[1:], apply)


@rule("concatenation")
def _joined(call: Call, inputs: tuple[Node, ...]) -> Node:
    parts = call.argument(0, "tensors")
    options = {key: value for key, value in call.kwargs.items() if key != "tensors"}

    def apply(weights: Weights, *changes: Tensor) -> Tensor:
        given, like = iter(changes), changes[0]
        filled = [
            next(given) if varies(part) else like.new_zeros(len(like), *weights(part).shape[1:])
            for part in parts
        ]
        return call.function(filled, *call.args[1:], **options)

    return Linear(inputs, call.shape[1:], apply)


@rule("elementwise", "clamp", "maximum", "gate")
def _activation(call: Call, inputs: tuple[Node, ...]) -> Node:
    facts, source = OPERATORS[call.name], _only(inputs)
    settings = (call.argument(i, *each) for i, each in enumerate(facts.defaults().items(), 1))
    describe: Callable[..., Any] = facts.describe or clamp
    slopes = call.kwargs.get("slopes") or describe(*map(Weights(), settings)).slopes
    # The split decides which vectors a checkpoint holds, so it goes by name and not by the slopes.
    splits = call.name not in ("abs", "absolute", "sin", "cos")
    return Nonlinear((source,), call.shape[1:], lambda _: slopes, splits)


@rule("prelu")
def _prelu(call: Call, inputs: tuple[Node, ...]) -> Node:
    def slopes(weights: Weights) -> tuple[Number, Number]:
        learned = weights(call.argument(1, "weight"))
        return learned.min().clamp(max=1), learned.max().clamp(min=1)

    return Nonlinear((_only(inputs),), call.shape[1:], slopes, elementwise=True)


def _with_constant(call: Call, inputs: tuple[Node, ...], factor: float) -> Node:
    if call.index:
        raise Refusal("uses the positions of extreme values, which jump")
    return gain((_only(inputs),), call.shape[1:], factor)


@rule("sort", "extreme", "norm")
def _nonexpansive(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.name in ("max", "min") and call.index is None:
        return _activation(call, inputs)
    if call.name == "linalg_vector_norm" and call.argument(1, "ord", 2) != 2:
        raise Refusal("takes a norm other than l2, which has no rule yet")
    return _with_constant(call, inputs, 1.0)


@rule("softmax")
def _softmax(call: Call, inputs: tuple[Node, ...]) -> Node:
    axis = call.argument(1, "dim")
    width = max(call.shape[1:]) if axis is None else call.shape[axis]
    return _with_constant(call, inputs, Softmax(width, "log" in call.name).lipschitz)


@rule("max_pool", "lp_pool")
def _pooled(call: Call, inputs: tuple[Node, ...]) -> Node:
    """The constant is the square root of the most windows that one entry lies in."""
    if call.name.startswith("adaptive"):
        sides = zip(inputs[0].shape, call.shape[1:], strict=True)
        windows = math.prod(math.ceil(new / old) + 1 for old, new in sides if old % new)
        return _with_constant(call, inputs, math.sqrt(windows))
    axes, is_lp = int(call.name.partition("pool")[2][0]), call.name.startswith("lp")
    kernel = per_axis(call.argument(1 + is_lp, "kernel_size"), axes)
    stride = per_axis(call.argument(2 + is_lp, "stride") or kernel, axes)
    dilation = per_axis(1 if is_lp else call.argument(4, "dilation", 1), axes)
    windows = math.prod(
        math.ceil(k * math.gcd(s, d) / s) for k, s, d in zip(kernel, stride, dilation, strict=True)
    )
    power = call.argument(1, "norm_type") if is_lp else math.inf
    per_window = math.prod(kernel) ** max(1 / power - 0.5, 0)
    return _with_constant(call, inputs, math.sqrt(windows) * per_window)
