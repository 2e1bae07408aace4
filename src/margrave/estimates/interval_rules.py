"""What a recorded call does to intervals: one rule for each family of operators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.core.tensors import per_example, precise
from margrave.estimates.recording import PROBE_BATCH, Call, Stored, Weights, varies
from margrave.graph.operators import Softmax
from margrave.graph.signals import Refusal
from margrave.graph.table import OPERATORS, registering

# The mean and variance of the measured batch, at each BatchNorm call that is learning.
Statistics = Mapping[Call, tuple[Tensor, Tensor]]

_TAKE_CONSTANTS_PER_EXAMPLE = ("add", "multiply", "divide", "concatenation", "maximum")


class Box(NamedTuple):
    """The values within ``radius`` of ``centre``, entry by entry. Both have the batch's shape."""

    centre: Tensor
    radius: Tensor

    @classmethod
    def between(cls, low: Tensor, high: Tensor) -> "Box":
        centre = low.lerp(high, 0.5)
        return cls(centre, high - centre)

    @property
    def low(self) -> Tensor:
        return self.centre - self.radius

    @property
    def high(self) -> Tensor:
        return self.centre + self.radius


@dataclass
class Pass:
    """One walk through the recorded calls, with the weights of the moment.

    ``shrink`` multiplies the upper ends of unstable ReLUs, as SABR does.
    """

    statistics: Statistics
    shrink: float = 1.0
    weights: Weights = field(default_factory=Weights)

    def value(self, call: Call, *inputs: Tensor) -> Tensor:
        """Repeat ``call`` on other values of its operands."""
        family, first = OPERATORS[call.name].family, inputs[0]
        if family == "reshape":
            return first.reshape(-1, *call.shape[1:])
        if family in ("identity", "dropout"):
            return first
        if family == "batch_norm":
            factor, shift = self.normalisation(call)
            return torch.addcmul(shift, first, factor)
        if family == "gate":
            return call.kwargs["function"](first)
        if call.name == "log_softmax":  # It may have been written as two calls.
            return F.log_softmax(first, call.argument(1, "dim"))
        given = dict(zip(call.operands, inputs, strict=True))

        def value_of(each: Any) -> Tensor:
            found = given[each] if varies(each) else self.weights(each)
            # A constant may have been expanded to the recorded batch.
            expanded = found.ndim == first.ndim and found.shape[0] == PROBE_BATCH
            if expanded and not varies(each) and family in _TAKE_CONSTANTS_PER_EXAMPLE:
                return found[:1].expand(len(first), *found.shape[1:])
            return found

        return call.repeat(value_of, (Call, Stored, Tensor))

    def normalisation(self, call: Call) -> tuple[Tensor, Tensor]:
        """Return BatchNorm as a factor and a shift for each channel."""
        mean, variance, weight, bias = map(self.weights, batch_norm_arguments(call))
        mean, variance = self.statistics.get(call, (mean, variance))
        factor = (variance + call.argument(7, "eps", 1e-5)).rsqrt()
        factor = factor if weight is None else factor * weight
        shift = -mean * factor if bias is None else bias - mean * factor
        shape = (-1, *[1] * (len(call.shape) - 2))
        return factor.view(shape), shift.view(shape)


def batch_norm_arguments(call: Call) -> list[Any]:
    """Return the running mean and variance, the weight and the bias. ATen orders them otherwise."""
    places = (1, 2, 3, 4) if call.function is F.batch_norm else (3, 4, 1, 2)
    return list(map(call.argument, places, ("running_mean", "running_var", "weight", "bias")))


# A rule checks its call once, and returns the function ``(pass, *boxes)`` that each step runs.
Image = Callable[..., Box]
RULES: dict[str, Callable[[Call], Image]] = {}
rule = partial(registering, RULES)


def _check_one_operand(call: Call) -> None:
    if len(call.operands) != 1:
        raise Refusal("combines two values that depend on the input; use a fixed factor")


def _affine(call: Call, spread: Callable[[Pass, Tensor], Tensor]) -> Image:
    _check_one_operand(call)
    # Under autocast only the products may be coarse: in bfloat16, centre ± radius would lose a
    # small radius altogether.
    return lambda now, box: Box(
        precise(now.value(call, box.centre)), precise(spread(now, box.radius))
    )


@rule("identity", "reshape", "permutation", "selection", "sum")
def _copied_or_summed(call: Call) -> Image:
    return _affine(call, lambda now, radius: now.value(call, radius))


@rule("dropout")
def _dropout(call: Call) -> Image:
    if call.argument(2, "training", call.kwargs.get("train")):
        raise Refusal("stays random in evaluation mode; pass training=self.training")
    return _copied_or_summed(call)


@rule("resample")
def _resampled(call: Call) -> Image:
    if "bicubic" in call.name or call.kwargs.get("mode") == "bicubic":
        raise Refusal("is bicubic, and so has negative weights; resample linearly")
    return _copied_or_summed(call)


@rule("pad")
def _padded(call: Call) -> Image:
    """The padding's own value, which may be -inf, has no radius."""
    kwargs = {key: value for key, value in call.kwargs.items() if key != "value"}
    zeros = replace(call, args=call.args[: 2 + (call.name == "pad")], kwargs=kwargs)
    return _affine(call, lambda now, radius: now.value(zeros, radius))


@rule("negation", "multiply", "divide")
def _scaled(call: Call) -> Image:
    if "div" in call.name and (
        varies(call.argument(1, "other")) or call.kwargs.get("rounding_mode")
    ):
        raise Refusal("divides by a value that depends on the input, or rounds")
    return _affine(call, lambda now, radius: now.value(call, radius).abs())


@rule("linear", "convolution", "matmul", "einsum", "addmm")
def _weighted(call: Call) -> Image:
    """The radius meets the weights' absolute values, and no bias."""
    family, args, kwargs = OPERATORS[call.name].family, call.args, call.kwargs
    if family == "addmm":
        kwargs = {"alpha": abs(kwargs.get("alpha", 1)), "beta": int(varies(args[0]))}
        if kwargs["beta"]:
            raise Refusal("takes its input as the bias; write the product and the sum apart")
    elif family in ("linear", "convolution") and len(args) > 2:
        args = (*args[:2], None, *args[3:])
    elif family in ("linear", "convolution"):
        kwargs = kwargs | {"bias": None}
    linear = replace(call, args=args, kwargs=kwargs)

    def spread(now: Pass, radius: Tensor) -> Tensor:
        kinds = (Call, Stored, Tensor)
        return linear.repeat(
            lambda each: radius if varies(each) else now.weights(each).abs(), kinds
        )

    return _affine(call, spread)


@rule("batch_norm")
def _batch_norm(call: Call) -> Image:
    if call.argument(5, "training"):
        raise Refusal("uses the batch's own statistics; set track_running_stats=True")

    def image(now: Pass, box: Box) -> Box:
        factor, shift = now.normalisation(call)
        return Box(torch.addcmul(shift, box.centre, factor), box.radius * factor.abs())

    return image


@rule("add")
def _sum(call: Call) -> Image:
    alpha = abs(call.kwargs.get("alpha", 1))
    sides = (call.argument(0, "input"), call.argument(1, "other"))
    sizes = (alpha, 1) if call.name == "rsub" else (1, alpha)
    factors = [size for size, side in zip(sizes, sides, strict=True) if varies(side)]

    def image(now: Pass, *boxes: Box) -> Box:
        centre = now.value(call, *(box.centre for box in boxes))
        radii = [b.radius if f == 1 else f * b.radius for f, b in zip(factors, boxes, strict=True)]
        return Box(centre, sum(radii[1:], radii[0]).expand_as(centre))

    return image


@rule("concatenation", "clamp", "maximum", "extreme", "sort", "max_pool")
def _never_falling(call: Call) -> Image:
    if call.index:
        raise Refusal("uses the positions of extreme values, which jump")

    def image(now: Pass, *boxes: Box) -> Box:
        lows, highs = (box.low for box in boxes), (box.high for box in boxes)
        return Box.between(now.value(call, *lows), now.value(call, *highs))

    return image


class _ReLU(torch.autograd.Function):
    """ReLU on a centre and a radius, in half the passes over memory that autograd would take."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, radius: Tensor) -> tuple[Tensor, ...]:
        low, high = (centre - radius).relu_(), (centre + radius).relu_()
        ctx.save_for_backward(low, high)
        return tuple(Box.between(low, high))

    @staticmethod
    def backward(ctx: Any, to_centre: Tensor, to_radius: Tensor) -> tuple[Tensor, ...]:
        (low, high), where_positive = ctx.saved_tensors, torch.ops.aten.threshold_backward
        to_low = where_positive(to_centre - to_radius, low, 0)
        return tuple(Box.between(to_low, where_positive(to_centre + to_radius, high, 0)))


def _relu(now: Pass, box: Box) -> Box:
    if now.shrink == 1:
        return Box(*_ReLU.apply(*box))
    low, high = box.low, box.high
    return Box.between(low.relu(), high.relu() * torch.where(low < 0, now.shrink, 1.0))


def _turning(call: Call, turns: tuple[float, ...]) -> Image:
    """A curve's extremes lie at the ends of the interval, or where it turns."""

    def image(now: Pass, box: Box) -> Box:
        low, high = box.low, box.high
        points = (low, high, *(high.minimum(low.clamp(min=turn)) for turn in turns))
        values = torch.stack([now.value(call, point) for point in points])
        return Box.between(values.amin(0), values.amax(0))

    return image


@rule("elementwise")
def _activation(call: Call) -> Image:
    facts = OPERATORS[call.name]
    assert facts.describe is not None
    settings = (call.argument(i, *each) for i, each in enumerate(facts.defaults().items(), 1))
    op = facts.describe(*map(Weights(), settings))
    if op.slopes[0] >= 0:
        return _relu if call.name == "relu" else _never_falling(call)
    if op.turns:
        return _turning(call, op.turns)
    steepest = max(-op.slopes[0], op.slopes[1])  # A wave turns without end.
    return lambda now, box: Box(now.value(call, box.centre), steepest * box.radius)


@rule("prelu")
def _prelu(call: Call) -> Image:
    return _turning(call, (0.0,))


@rule("gate")
def _gate(call: Call) -> Image:
    return _turning(call, call.kwargs["turns"])


@rule("norm", "lp_pool")
def _norm(call: Call) -> Image:
    """A norm grows with the size of each entry. PyTorch's pooling of power 1 is a plain sum."""
    if call.name.startswith("lp") and call.argument(1, "norm_type") == 1:
        return _copied_or_summed(call)

    def image(now: Pass, box: Box) -> Box:
        size = box.centre.abs()
        # The floor keeps the root's gradient finite.
        ends = (end.clamp(min=1e-6) for end in (size - box.radius, size + box.radius))
        return Box.between(*(now.value(call, end) for end in ends))

    return image


def _by_slope(call: Call, slope: float) -> Image:
    """No entry changes by more than the l2 Lipschitz constant times the radius's length."""

    def image(now: Pass, box: Box) -> Box:
        centre = now.value(call, box.centre)
        length = per_example(box.radius.flatten(1).norm(dim=1), centre)
        return Box(centre, (slope * length).expand_as(centre))

    return image


@rule("softmax")
def _softmax(call: Call) -> Image:
    axis = call.argument(1, "dim")
    width = max(call.shape[1:]) if axis is None else call.shape[axis]
    return _by_slope(call, Softmax(width, "log" in call.name).lipschitz)


@rule("marked")
def _orthogonal_layer(call: Call) -> Image:
    return _by_slope(call, 1.0)
