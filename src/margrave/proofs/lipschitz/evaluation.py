"""How far floating-point evaluation can be from exact arithmetic, node by node."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.folding import steps_of
from margrave.graph.frozen import Graph, Node
from margrave.graph.operators import Affine, Concat, Curve, Pool, Softmax
from margrave.graph.rounding import TINY, UNIT
from margrave.proofs.lipschitz.gains import Gain
from margrave.proofs.lipschitz.liplt import Shortcut, by_end

# Sums and products on the way to a node's value may be this much larger than our bound of it.
HEADROOM = 16
FLOAT64 = torch.finfo(torch.float64)


@dataclass(frozen=True)
class Arithmetic:
    """The worst of the float types that a model computes in: its roundoff and its normal range."""

    unit: float
    tiny: float
    largest: float
    mixed: bool

    @classmethod
    def of(cls, types: Collection[torch.dtype]) -> "Arithmetic":
        limits = [torch.finfo(each) for each in types]
        unit, tiny = max(each.eps for each in limits) / 2, max(each.tiny for each in limits)
        return cls(unit, tiny, min(each.max for each in limits), len(types) > 1)


def local_error(node: Node, gain: Gain, size: Tensor) -> Tensor:
    """Bound what the graph's float64 adds at a node, for inputs of norm ``size``.

    The bound is infinite where the node may overflow.
    """
    underflow = math.sqrt(node.size) * gain.terms * FLOAT64.tiny
    error = _rounding(node, gain, size, UNIT) + underflow
    return torch.where(_peak(gain, size) < FLOAT64.max / 2, error * (1 + 16 * UNIT), math.inf)


def executed_error(node: Node, gain: Gain, size: Tensor, arithmetic: Arithmetic) -> Tensor:
    """Bound what the model's own arithmetic adds at a node. At the input, that is a cast."""
    steps, peak, op = steps_of(node), _peak(gain, size), node.op
    error = _rounding(node, gain, size, arithmetic.unit)
    root, tiny = math.sqrt(node.size), arithmetic.tiny
    if arithmetic.mixed or not node.inputs:
        # A cast leaves no node in the graph, so one may follow any step.
        error = error + 2 * max(1, len(steps)) * arithmetic.unit * peak + root * tiny
    underflow: Tensor | float = root * gain.terms * tiny
    if steps:
        underflow, peak = _through_steps(steps, gain, size, tiny)
    elif isinstance(op, Pool) and op.power:
        underflow, peak = root * (gain.terms * tiny) ** (1 / op.power), peak.maximum(peak**op.power)
    elif isinstance(op, Softmax) and op.log:
        # Written as log(softmax(z)), it is infinite once a probability underflows.
        peak = torch.where(2 * size + math.log(op.width) < -math.log(tiny), peak, math.inf)
    elif isinstance(op, Curve) and op.name == "logsigmoid":
        # So is log(sigmoid(z)).
        peak = torch.where(size + 1 < -math.log(tiny), peak, math.inf)
    elif isinstance(op, Curve) and op.name == "softplus":
        options = {key: abs(float(value)) for key, value in op.options}
        peak = peak.maximum((options["beta"] * size).clamp(max=options["threshold"]).exp() / 8)
    error = (error + underflow) * (1 + 32 * UNIT)
    return torch.where(peak < arithmetic.largest / HEADROOM, error, math.inf)


def _rounding(node: Node, gain: Gain, size: Tensor, unit: float) -> Tensor:
    # A jump counts at the example and at the changed input.
    jump = 2 * node.op.jump if isinstance(node.op, Curve) else 0.0
    return gain.rate(unit) * size + gain.floor(unit) + math.sqrt(node.size) * jump + TINY


def _peak(gain: Gain, size: Tensor) -> Tensor:
    return size * max(1.0, gain.magnitude) + gain.offset


def _through_steps(
    steps: Sequence[Affine], gain: Gain, size: Tensor, tiny: float
) -> tuple[Tensor, Tensor]:
    """Return what underflow can take from a chain of affine steps, and its largest value.

    Rounding is relative, so the merged weights account for it. These two are not: a step that
    makes values tiny or huge does its harm even if the next one scales them back.
    """
    lost, peak = torch.zeros_like(size), size
    for step in steps:
        layer = step.map
        magnitude = layer.magnitude if math.isfinite(layer.magnitude) else gain.magnitude
        # Results can underflow, and so can weights when they are cast.
        own = (layer.terms + 4) * tiny * (math.sqrt(layer.sizes[1]) + size)
        lost = 2 * (lost * magnitude + own)
        # A mean is a sum before it is a quotient.
        summed = size * math.sqrt(layer.terms)
        size = size * magnitude + step.bias_size + lost
        peak = torch.stack([peak, summed, size]).amax(0).clamp(min=magnitude)
    return lost, peak


def evaluation_errors(
    graph: Graph,
    gains: Sequence[Gain],
    shortcuts: Sequence[Shortcut],
    sizes: Sequence[Tensor],
    executed: Arithmetic | None = None,
) -> list[Tensor]:
    """Bound each node's error, given the norms of the nodes' values, one for each example.

    The errors are those of the graph in float64, or else of the model as ``executed``.
    """
    endings, nothing = by_end(shortcuts), torch.zeros_like(sizes[0])

    def arising(index: int, size: Tensor) -> Tensor:
        if executed:
            return executed_error(graph.nodes[index], gains[index], size, executed)
        return local_error(graph.nodes[index], gains[index], size) if index else nothing

    errors = [arising(0, sizes[0])]
    added = list(errors)

    def carried(index: int, earlier: list[Tensor]) -> Tensor:
        parts = torch.stack(earlier)
        joined = parts.norm(dim=0) if isinstance(graph.nodes[index].op, Concat) else parts.sum(0)
        return (gains[index].norm * joined + added[index]) * (1 + (16 + len(parts)) * UNIT)

    for index, node in enumerate(graph.nodes[1:], 1):
        size = torch.stack([sizes[each] + errors[each] for each in node.inputs]).sum(0)
        added.append(arising(index, size))
        error = carried(index, [errors[each] for each in node.inputs])
        for shortcut in endings.get(index, ()):
            # The block passes on the error that it receives, and adds what arises inside it.
            inside: dict[int, Tensor] = {}
            for each in range(shortcut.start + 1, index + 1):
                sources = graph.nodes[each].inputs
                inside[each] = carried(each, [inside.get(i, nothing) for i in sources])
            passed = (shortcut.gain * errors[shortcut.start] + inside[index]) * (1 + 8 * UNIT)
            error = torch.fmin(error, passed)
        errors.append(error.nan_to_num(math.inf, math.inf))
    return errors
