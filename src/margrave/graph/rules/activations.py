"""Element-wise functions, sorting and softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from margrave.graph import elementwise
from margrave.graph.operators import Kink, Operator, Softmax, Sort
from margrave.graph.rules.arithmetic import affine
from margrave.graph.rules.calls import Call, rule
from margrave.graph.signals import Builder, Refusal, Signal, constant, for_one_example, owners
from margrave.graph.table import OPERATORS


def kink(graph: Builder, signal: Signal, slope: Tensor | float) -> Signal:
    second = owners(signal.labels)
    slopes = for_one_example(constant(slope).double(), second)
    op = Kink(slopes[0].clone() if (slopes == slopes[0]).all() else slopes)
    return graph.apply(op, signal.labels, second)


@rule("elementwise")
def each_entry(call: Call) -> Signal:
    facts, signal = OPERATORS[call.name], call.signal
    settings = dict(list(call.arguments.items())[1:])
    if unknown := sorted(settings.keys() - facts.defaults().keys()):
        raise Refusal(f"{call.name} has settings without a rule: {', '.join(unknown)}")
    if call.name == "softplus" and not call["threshold"] >= 20:
        raise Refusal("softplus jumps where it turns linear; leave its threshold at 20 or more")
    assert facts.describe
    op = facts.describe(**settings)
    if isinstance(op, Kink):
        return kink(call.graph, signal, op.slope)
    result = call.graph.each_entry(signal, op)
    return affine(call.graph, result, call["scale"]) if call.name == "elu" else result


@rule("prelu")
def parametric_relu(call: Call) -> Signal:
    signal = call.signal
    return kink(call.graph, signal, call["weight"].reshape(-1, *[1] * (signal.ndim - 2)))


def _limited(graph: Builder, signal: Signal, limit: Any, *, above: bool) -> Signal:
    """Return the minimum of a signal and a ``limit`` above it, or the maximum with one below."""
    if limit is None or (isinstance(limit, float) and limit == (math.inf if above else -math.inf)):
        return signal
    if isinstance(limit, Signal):
        return graph.max_and_min(signal.labels, limit.labels)[above]
    sign, limit = -1.0 if above else 1.0, constant(limit).double()
    return affine(graph, kink(graph, affine(graph, signal, sign, -sign * limit), 0.0), sign, limit)


@rule("clamp")
def clamp(call: Call) -> Signal:
    signal = call.signal
    low, high = (call.get(key, call.get(f"{key}_val")) for key in ("min", "max"))
    ends = {"min": low, "max": high}
    fixed = {
        k: float(v) for k, v in ends.items() if isinstance(v, int | float) and math.isfinite(v)
    }
    # A single limit of 0 is a ReLU, which has better local bounds.
    if any(fixed.values()) and len(fixed) == sum(each is not None for each in ends.values()):
        return call.graph.each_entry(signal, elementwise.clamp(**fixed))
    return _limited(call.graph, _limited(call.graph, signal, low, above=False), high, above=True)


@rule("maximum")
def extreme_of_two(call: Call) -> Signal:
    left, right = call["self"], call["other"]
    signal, limit = (left, right) if isinstance(left, Signal) else (right, left)
    return _limited(call.graph, signal, limit, above=call.name.startswith("min"))


def along(call: Call, op: Operator) -> Signal:
    rows = call.signal.labels.movedim(call["dim"], -1)
    result = call.graph.apply(op, rows, owners(rows, 1), rows.shape[-1:])
    return Signal(result.labels.movedim(-1, call["dim"]))


@rule("sort")
def sort(call: Call) -> tuple[Signal, None]:
    labels, axis = call.signal.labels, call["dim"]
    if labels.shape[axis] == 2:
        larger, smaller = call.graph.max_and_min(*labels.unbind(axis))
        ordered = torch.stack([smaller.labels, larger.labels], axis)
    else:
        ordered = along(call, Sort(labels.shape[axis])).labels
    return Signal(ordered.flip(axis) if call["descending"] else ordered), None


@rule("softmax")
def softmax(call: Call) -> Signal:
    return along(call, Softmax(call.signal.shape[call["dim"]], "log" in call.name))
