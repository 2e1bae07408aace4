"""What each recorded call does to a change of its input."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from margrave.core.evaluation import evaluation_mode
from margrave.core.tensors import per_axis, per_example
from margrave.estimates.nodes import Linear, Node, Nonlinear, Number, gain
from margrave.estimates.recording import Call, Weights, varies


class NoRule(Exception):
    """Why a call has no Lipschitz estimate."""


Rule = Callable[[Call, tuple[Node, ...]], Node]
RULES: dict[str, Rule] = {}

_SLOPES = dict.fromkeys(
    "relu relu6 tanh hardtanh softplus softsign log_sigmoid softshrink tanhshrink clamp clip "  # noqa: SIM905
    "rrelu clamp_min clamp_max maximum minimum max min".split(),
    (0.0, 1.0),
) | {
    "sigmoid": (0.0, 0.25),
    "hardsigmoid": (0.0, 1 / 6),
    "gelu": (-0.129, 1.129),
    "silu": (-0.1, 1.1),
    "mish": (-0.113, 1.089),
    "hardswish": (-0.5, 1.5),
    "selu": (0.0, 1.7581),
    "celu": (0.0, 1.0),
}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _only(inputs: tuple[Node, ...]) -> Node:
    if len(inputs) != 1:
        raise NoRule("combines two values that depend on the input; use a fixed factor")
    return inputs[0]


def _repeated(call: Call, inputs: tuple[Node, ...]) -> Linear:
    def apply(weights: Weights, changes: Tensor) -> Tensor:
        return call.repeat(lambda each: changes if varies(each) else weights(each))

    return Linear((_only(inputs),), call.shape[1:], apply)


def _without_offset(affine: Callable[[Tensor], Tensor], changes: Tensor) -> Tensor:
    """Return ``affine(changes) - affine(0)``, at unit length so that no bias drowns a change."""
    lengths = changes.detach().flatten(1).norm(dim=1)
    lengths = lengths.where(lengths > 0, 1.0)
    units = changes / per_example(lengths, changes)
    outputs = affine(torch.cat([units, torch.zeros_like(units[:1])]))
    return (outputs[:-1] - outputs[-1:]) * per_example(lengths, outputs)


rule("avg_pool1d avg_pool2d avg_pool3d mean sum neg")(_repeated)
rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")(_repeated)
rule("interpolate getitem narrow select slice chunk split split_with_sizes unbind")(_repeated)
rule("matmul mm einsum unfold index_select repeat repeat_interleave")(_repeated)


@rule("permute transpose swapaxes movedim flip roll pixel_shuffle pixel_unshuffle channel_shuffle")
def _rearranged(call: Call, inputs: tuple[Node, ...]) -> Node:
    return replace(_repeated(call, inputs), isometry=True)


@rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshaped(call: Call, inputs: tuple[Node, ...]) -> Node:
    shape = call.shape[1:]
    return Linear(inputs, shape, lambda _, changes: changes.reshape(-1, *shape), isometry=True)


@rule("contiguous clone detach to type type_as float double")
def _unchanged(call: Call, inputs: tuple[Node, ...]) -> Node:
    return _only(inputs)


@rule("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def _dropout(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.argument(2, "training", call.kwargs.get("train")):
        raise NoRule("stays random in evaluation mode; pass training=self.training")
    return _only(inputs)


@rule("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _weighted(call: Call, inputs: tuple[Node, ...]) -> Node:
    if len(call.args) > 2:
        return _repeated(replace(call, args=(*call.args[:2], None, *call.args[3:])), inputs)
    return _repeated(replace(call, kwargs=call.kwargs | {"bias": None}), inputs)


@rule("pad")
def _padded(call: Call, inputs: tuple[Node, ...]) -> Node:
    """The padding's own value, which may be -inf, does not change with the input."""
    kwargs = {key: value for key, value in call.kwargs.items() if key != "value"}
    return _repeated(replace(call, args=call.args[:3], kwargs=kwargs), inputs)


@rule("addmm")
def _affine(call: Call, inputs: tuple[Node, ...]) -> Node:
    node = _repeated(call, inputs)
    return replace(node, apply=lambda w, x: _without_offset(lambda u: node.apply(w, u), x))


@rule("affine_map")
def _affine_module(call: Call, inputs: tuple[Node, ...]) -> Node:
    module: nn.Module = call.function  # type: ignore[assignment]

    def apply(_: Weights, changes: Tensor) -> Tensor:
        with evaluation_mode(module):
            return _without_offset(module.forward, changes)

    return Linear(inputs, call.shape[1:], apply)


@rule("batch_norm")
def _batch_norm(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.argument(5, "training"):
        raise NoRule("uses the batch's own statistics; set track_running_stats=True")

    def apply(weights: Weights, changes: Tensor) -> Tensor:
        factor = (weights(call.argument(2, "running_var")) + call.argument(7, "eps", 1e-5)).rsqrt()
        if (weight := call.argument(3, "weight")) is not None:
            factor = factor * weights(weight)
        return changes * factor.view(-1, *[1] * (changes.ndim - 2))

    return Linear((_only(inputs),), call.shape[1:], apply)


@rule("add radd iadd sub rsub isub")
def _sum(call: Call, inputs: tuple[Node, ...]) -> Node:
    alpha = call.kwargs.get("alpha", 1)
    signs = {"sub": (1, -alpha), "isub": (1, -alpha), "rsub": (-alpha, 1)}.get(
        call.name, (1, alpha)
    )
    sides = (call.argument(0, "input"), call.argument(1, "other"))
    factors = [sign for sign, side in zip(signs, sides, strict=True) if varies(side)]
    shape = call.shape[1:]
    if factors == [1] and inputs[0].shape == shape:
        return inputs[0]

    def apply(_: Weights, *changes: Tensor) -> Tensor:
        terms = [x if sign == 1 else sign * x for sign, x in zip(factors, changes, strict=True)]
        return sum(terms[1:], terms[0]).expand(-1, *shape)

    return Linear(inputs, shape, apply)


@rule("mul rmul imul multiply div truediv itruediv idiv divide true_divide")
def _scaled(call: Call, inputs: tuple[Node, ...]) -> Node:
    source = _only(inputs)
    first, second = call.argument(0, "input"), call.argument(1, "other")
    divides = "div" in call.name
    if divides and (varies(second) or call.kwargs.get("rounding_mode")):
        raise NoRule("divides by a value that depends on the input, or rounds")

    def apply(weights: Weights, changes: Tensor) -> Tensor:
        factor = weights(second if varies(first) else first)
        if isinstance(factor, Tensor) and factor.ndim == changes.ndim:
            factor = factor[:1]  # It may have been expanded to the recorded batch.
        return changes / factor if divides else changes * factor

    return Linear((source,), call.shape[1:], apply)


@rule("cat concat concatenate stack")
def _joined(call: Call, inputs: tuple[Node, ...]) -> Node:
    parts = call.argument(0, "tensors")
    axis = call.argument(1, "dim", call.kwargs.get("axis", 0))

    def apply(weights: Weights, *changes: Tensor) -> Tensor:
        given, like = iter(changes), changes[0]
        filled = [
            next(given) if varies(part) else like.new_zeros(len(like), *weights(part).shape[1:])
            for part in parts
        ]
        return call.function(filled, axis)

    return Linear(inputs, call.shape[1:], apply)


def _activation(
    call: Call, inputs: tuple[Node, ...], slopes: Callable[[Weights], tuple[Number, Number]]
) -> Node:
    return Nonlinear((_only(inputs),), call.shape[1:], slopes, elementwise=True)


@rule(" ".join(_SLOPES))
def _fixed_slopes(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.name in ("max", "min") and call.index is not None:
        return _nonexpansive(call, inputs)
    return _activation(call, inputs, lambda _: _SLOPES[call.name])


@rule("gated")
def _gated(call: Call, inputs: tuple[Node, ...]) -> Node:
    return _activation(call, inputs, lambda _: call.kwargs["slopes"])


@rule("leaky_relu")
def _leaky_relu(call: Call, inputs: tuple[Node, ...]) -> Node:
    slope = call.argument(1, "negative_slope", 0.01)
    return _activation(call, inputs, lambda _: (min(slope, 1.0), max(slope, 1.0)))


@rule("elu")
def _elu(call: Call, inputs: tuple[Node, ...]) -> Node:
    alpha = call.argument(1, "alpha", 1.0)
    return _activation(call, inputs, lambda _: (min(alpha, 0.0), max(alpha, 1.0)))


@rule("prelu")
def _prelu(call: Call, inputs: tuple[Node, ...]) -> Node:
    def slopes(weights: Weights) -> tuple[Number, Number]:
        learned = weights(call.argument(1, "weight"))
        return learned.min().clamp(max=1), learned.max().clamp(min=1)

    return _activation(call, inputs, slopes)


@rule("nonexpansive abs sin cos sort amax amin")
def _nonexpansive(call: Call, inputs: tuple[Node, ...]) -> Node:
    if call.index:
        raise NoRule("uses the positions of extreme values, which jump")
    return gain((_only(inputs),), call.shape[1:])


@rule("max_pool1d max_pool2d max_pool3d lp_pool1d lp_pool2d lp_pool3d")
def _pooled(call: Call, inputs: tuple[Node, ...]) -> Node:
    """An input lies in at most this many windows; the constant is the square root of that."""
    axes, is_lp = int(call.name[-2]), call.name.startswith("lp")
    kernel = per_axis(call.argument(1 + is_lp, "kernel_size"), axes)
    stride = per_axis(call.argument(2 + is_lp, "stride") or kernel, axes)
    dilation = per_axis(1 if is_lp else call.argument(4, "dilation", 1), axes)
    windows = math.prod(
        math.ceil(k * math.gcd(s, d) / s) for k, s, d in zip(kernel, stride, dilation, strict=True)
    )
    power = call.argument(1, "norm_type") if is_lp else math.inf
    per_window = math.prod(kernel) ** max(1 / power - 0.5, 0)
    return gain(inputs, call.shape[1:], math.sqrt(windows) * per_window)


@rule("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, inputs: tuple[Node, ...]) -> Node:
    sides = zip(inputs[0].shape, call.shape[1:], strict=True)
    windows = math.prod(math.ceil(new / old) + 1 for old, new in sides if old % new)
    return gain(inputs, call.shape[1:], math.sqrt(windows))
