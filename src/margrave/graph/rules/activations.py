"""Element-wise functions, sorting and softmax. Slopes and curvatures are rounded outwards."""

import math
from typing import Any

import torch
from torch import Tensor

from margrave.graph.operators import Curve, Kink, Operator, Softmax, Sort
from margrave.graph.rounding import up
from margrave.graph.rules.arithmetic import affine
from margrave.graph.rules.table import Call, rule
from margrave.graph.signals import Builder, Refusal, Signal, constant, for_one_example, owners

FIXED_CURVES = {
    "tanh": Curve("tanh", (0.0, 1.0), 0.77),
    "sigmoid": Curve("sigmoid", (0.0, 0.25), 0.0963),
    "log_sigmoid": Curve("logsigmoid", (0.0, 1.0), 0.25),
    "softsign": Curve("softsign", (0.0, 1.0), 2.0, (0.0,)),
    "tanhshrink": Curve("tanhshrink", (0.0, 1.0), 0.77),
    "silu": Curve("silu", (-0.09984, 1.09984), 0.5),
    "mish": Curve("mish", (-0.11253, 1.0885), 0.65),
    "selu": Curve("selu", (0.0, 1.7581), 1.7581, (0.0,)),
    "relu6": Curve("relu6", (0.0, 1.0), 0.0, (0.0, 6.0)),
    "hardswish": Curve("hardswish", (-0.5, 1.5), 0.33334, (-3.0, 3.0)),
    "hardsigmoid": Curve("hardsigmoid", (0.0, 0.16667), 0.0, (-3.0, 3.0)),
}


def kink(graph: Builder, signal: Signal, slope: Tensor | float) -> Signal:
    second = owners(signal.labels)
    slopes = for_one_example(constant(slope).double(), second)
    op = Kink(slopes[0].clone() if (slopes == slopes[0]).all() else slopes)
    return graph.write(graph.add(op, graph.read(signal.labels, second)), second)


@rule("relu", "leaky_relu", "abs", "absolute")
def rectify(call: Call) -> Signal:
    slope = -1.0 if call.name.startswith("abs") else call.get("negative_slope", 0.0)
    return kink(call.graph, call.signal, slope)


@rule("rrelu")
def randomised_relu(call: Call) -> Signal:
    if call["training"]:
        raise Refusal("draws its slopes at random in evaluation mode")
    return kink(call.graph, call.signal, (call["lower"] + call["upper"]) / 2)


@rule("prelu")
def parametric_relu(call: Call) -> Signal:
    signal = call.signal
    return kink(call.graph, signal, call["weight"].reshape(-1, *[1] * (signal.ndim - 2)))


@rule(*FIXED_CURVES)
def fixed_curve(call: Call) -> Signal:
    return call.graph.each_entry(call.signal, FIXED_CURVES[call.name])


def gelu_curve(approximate: str) -> Curve:
    dip = 0.12891 if approximate == "none" else 0.129
    return Curve("gelu", (-dip, 1 + dip), 0.8, (), (("approximate", approximate),))


@rule("gelu")
def gelu(call: Call) -> Signal:
    return call.graph.each_entry(call.signal, gelu_curve(call["approximate"]))


@rule("elu", "celu")
def exponential_unit(call: Call) -> Signal:
    alpha = float(constant(call["alpha"]))
    if call.get("input_scale", 1) != 1 or (call.name == "celu" and alpha <= 0):
        raise Refusal(f"{call.name} has settings without a rule; use alpha > 0 and no input scale")
    options = (("alpha", alpha),)
    if call.name == "celu":
        curve = Curve("celu", (0.0, 1.0), up(1 / alpha), (0.0,), options)
    else:
        curve = Curve("elu", (min(0.0, alpha), max(1.0, alpha)), abs(alpha), (0.0,), options)
    return affine(call.graph, call.graph.each_entry(call.signal, curve), call.get("scale", 1.0))


@rule("softplus")
def softplus(call: Call) -> Signal:
    beta, threshold = float(constant(call["beta"])), call["threshold"]
    if not (threshold >= 20 and beta):
        raise Refusal("softplus jumps where it turns linear; leave its threshold at 20 or more")
    jump = up(math.exp(-min(threshold, 100)) / abs(beta))
    options = (("beta", beta), ("threshold", min(threshold, 100)))
    curve = Curve("softplus", (0.0, 1.0), up(abs(beta) / 4), (), options, jump)
    return call.graph.each_entry(call.signal, curve)


def shrinking(width: float) -> Curve:
    return Curve("softshrink", (0.0, 1.0), 0.0, (-width, width), (("lambd", width),))


@rule("softshrink")
def softshrink(call: Call) -> Signal:
    return call.graph.each_entry(call.signal, shrinking(float(constant(call["lambd"]))))


def _limited(graph: Builder, signal: Signal, limit: Any, *, above: bool) -> Signal:
    """Return the minimum of a signal and a ``limit`` above it, or the maximum with one below."""
    if limit is None or (isinstance(limit, float) and limit == (math.inf if above else -math.inf)):
        return signal
    if isinstance(limit, Signal):
        return graph.max_and_min(signal.labels, limit.labels)[above]
    sign, limit = -1.0 if above else 1.0, constant(limit).double()
    return affine(graph, kink(graph, affine(graph, signal, sign, -sign * limit), 0.0), sign, limit)


@rule("clamp", "clip", "clamp_min", "clamp_max", "hardtanh")
def clamp(call: Call) -> Signal:
    signal = call.signal
    low, high = (call.get(key, call.get(f"{key}_val")) for key in ("min", "max"))
    ends = {"min": low, "max": high}
    fixed = {
        k: float(v) for k, v in ends.items() if isinstance(v, int | float) and math.isfinite(v)
    }
    # A single limit of 0 is a ReLU, which has better local bounds.
    if any(fixed.values()) and len(fixed) == sum(each is not None for each in ends.values()):
        curve = Curve("clamp", (0.0, 1.0), 0.0, tuple(fixed.values()), tuple(fixed.items()))
        return call.graph.each_entry(signal, curve)
    return _limited(call.graph, _limited(call.graph, signal, low, above=False), high, above=True)


@rule("maximum", "minimum")
def extreme_of_two(call: Call) -> Signal:
    left, right = call["self"], call["other"]
    signal, limit = (left, right) if isinstance(left, Signal) else (right, left)
    return _limited(call.graph, signal, limit, above=call.name.startswith("min"))


def along(call: Call, op: Operator) -> Signal:
    rows = call.signal.labels.movedim(call["dim"], -1)
    second = owners(rows, 1)
    node = call.graph.add(op, call.graph.read(rows, second))
    return call.graph.write(node, second, rows.shape[-1:]).moved(
        lambda labels: labels.movedim(-1, call["dim"])
    )


@rule("sort")
def sort(call: Call) -> tuple[Signal, None]:
    labels, axis = call.signal.labels, call["dim"]
    if labels.shape[axis] == 2:
        larger, smaller = call.graph.max_and_min(*labels.unbind(axis))
        ordered = torch.stack([smaller.labels, larger.labels], axis)
    else:
        ordered = along(call, Sort(labels.shape[axis])).labels
    return Signal(ordered.flip(axis) if call["descending"] else ordered), None


@rule("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(call: Call) -> Signal:
    return along(call, Softmax(call.signal.shape[call["dim"]], "log" in call.name))
