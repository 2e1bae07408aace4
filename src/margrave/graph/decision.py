"""The graph of a model's decision: the scores from before its final softmax or sigmoid.

Such a head changes no answer in exact arithmetic, but it flattens large margins, so a bound that
passed through it would prove far less.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from margrave.core.errors import InputError
from margrave.graph.frozen import Graph, Node, pruned
from margrave.graph.maps import Gather, Scale
from margrave.graph.operators import Affine, Concat, Curve, Kink, Operator, Softmax
from margrave.graph.rounding import gamma, product, total

# Far more than the few float64 roundings of a boundary or of an inverse function.
PADDING = 2.0**-45
# A head whose scores differ by this many roundoffs, times 1 + log(classes), does not tie.
ROUNDOFFS_OF_A_TIE = 256
SIGMOIDS = ("sigmoid", "logsigmoid")


@dataclass(frozen=True)
class Decision:
    """The model picks a class whose score in ``graph`` leads all others by more than ``slack``."""

    graph: Graph
    slack: float = 0.0


def decision(graph: Graph, boundary: float = 0.0, unit: float | None = None) -> Decision:
    """Return the class scores. A single output means class 1 above ``boundary``.

    With ``unit``, the roundoff of the model's float type, the claim also holds for the head as
    executed, whose outputs can round to a tie.
    """
    classes = _classes(graph)
    if classes == 1:
        found = _before_head(graph, _output_cut(graph, boundary), unit) if boundary else None
        return found or own_scores(graph, boundary)
    nodes = list(graph.nodes)
    if unit is None:
        while _keeps_order(nodes[-1].op, classes):
            nodes = list(pruned(nodes, nodes[-1].inputs[0]))
        graph = _with_nodes(graph, nodes)
        cut = _shared_cut(graph) if classes == 2 else None
        return (cut and _before_head(graph, cut, unit)) or Decision(graph)
    # Per-class sigmoids tie wherever two saturate, so they stay, and pay for their rounding.
    if isinstance(nodes[-1].op, Softmax) and _keeps_order(nodes[-1].op, classes):
        return Decision(_with_nodes(graph, nodes[:-1]), _tie(classes, unit))
    return own_scores(graph, boundary)


def own_scores(graph: Graph, boundary: float = 0.0) -> Decision:
    """Return the outputs themselves as the scores, or (0, output - boundary) for a single one."""
    if _classes(graph) > 1:
        return Decision(_with_nodes(graph, list(graph.nodes)))
    return _at_cut(graph, _output_cut(graph, boundary))


def _classes(graph: Graph) -> int:
    if sum(side != 1 for side in graph.output_shape) > 1:
        raise InputError(
            "The model must return one row of logits per input, but gave outputs of shape "
            f"{graph.output_shape}."
        )
    return graph.nodes[-1].size


def _with_nodes(graph: Graph, nodes: list[Node]) -> Graph:
    return replace(graph, nodes=tuple(nodes), output_shape=(nodes[-1].size,))


def _keeps_order(op: Operator, classes: int) -> bool:
    return (isinstance(op, Softmax) and op.width == classes) or (
        isinstance(op, Curve) and op.name in SIGMOIDS
    )


def _tie(classes: int, unit: float) -> float:
    return ROUNDOFFS_OF_A_TIE * unit * (1 + math.log(classes))


@dataclass(frozen=True)
class _Cut:
    """The class depends on one number: ``entry`` of ``node``, less its entry ``rival`` if given.

    It is 1 where that number is above ``high`` and 0 below ``low``; the reverse if not ``rising``.
    """

    node: int
    entry: int
    low: float
    high: float
    rising: bool = True
    rival: int | None = None


def _output_cut(graph: Graph, boundary: float) -> _Cut:
    # 0 and 1/2 are exact, and log(1/2) is not.
    margin = 0.0 if boundary in (0.0, 0.5) else PADDING
    return _Cut(graph.last, 0, boundary - margin, boundary + margin)


def _at_cut(graph: Graph, cut: _Cut, slack: float = 0.0) -> Decision:
    """End the graph in two scores, whose difference is the cut's number less its threshold."""
    nodes = list(pruned(graph.nodes, cut.node))
    size = nodes[-1].size
    threshold = 0.0 if cut.low <= 0 <= cut.high else (cut.low + cut.high) / 2
    index, shifts = [size if cut.rival is None else cut.rival, cut.entry], [0.0, -threshold]
    order = slice(None, None, 1 if cut.rising else -1)
    bias = torch.tensor(shifts[order], dtype=torch.float64) if threshold else None
    op = Affine(Gather(torch.tensor(index[order]), size), bias, abs(threshold))
    nodes.append(Node(op, (len(nodes) - 1,), 2, nodes[-1].name))
    uncertainty = max(cut.high - threshold, threshold - cut.low)
    return Decision(_with_nodes(graph, nodes), total(uncertainty, slack))


def _before_head(graph: Graph, cut: _Cut, unit: float | None) -> Decision | None:
    """Carry the boundary back through each function that keeps the order on its two sides."""
    found = None
    while cut.rival is None:
        line = _line(graph, cut.node, cut.entry)
        op = graph.nodes[line.node].op
        if unit is not None and not (line.only_moves and _keeps_order(op, 2)):
            break
        inner = line.solve(cut)
        earlier = inner and _through(graph.nodes[inner.node], inner)
        if earlier is None:
            break
        found = cut = earlier
        if unit is not None:
            return _at_cut(graph, found, _tie(2, unit))
    return _at_cut(graph, found) if found else None


@dataclass(frozen=True)
class _Line:
    """A value as ``factor · v + shift``, with v the ``entry`` of ``node``.

    The true factor is within ``rate · |factor|`` of this one, and the true shift within ``error``.
    """

    node: int
    entry: int
    factor: float = 1.0
    shift: float = 0.0
    rate: float = 0.0
    error: float = 0.0
    only_moves: bool = True

    def solve(self, cut: _Cut) -> _Cut | None:
        """Express a cut of the value as one of v."""
        if self.only_moves:
            return replace(cut, node=self.node, entry=self.entry)
        if not (1e-100 < abs(self.factor) < 1e100 and self.rate < 1e-6):
            return None
        gaps = (cut.low - self.shift, cut.high - self.shift)
        ends = [gap / self.factor for gap in gaps]
        margin = (2 * self.rate + PADDING) * max(map(abs, ends)) + 2 * self.error / abs(self.factor)
        rising = cut.rising == (self.factor > 0)
        return _Cut(self.node, self.entry, min(ends) - margin, max(ends) + margin, rising)


def _line(graph: Graph, index: int, entry: int) -> _Line:
    """Follow one entry back through copies, scalings and shifts."""
    line = _Line(index, entry)
    while True:
        node, entry = graph.nodes[line.node], line.entry
        if isinstance(op := node.op, Concat):
            for source in node.inputs:
                if entry < graph.nodes[source].size:
                    break
                entry -= graph.nodes[source].size
            line = replace(line, node=source, entry=entry)
            continue
        if not isinstance(op, Affine):
            return line
        if isinstance(op.map, Scale):
            factor, moved = float(op.map.factor.expand(node.size)[entry]), entry
        elif isinstance(op.map, Gather) and op.map.index[entry] < op.map.size:
            factor, moved = 1.0, int(op.map.index[entry])
        else:
            return line
        line = replace(line, node=node.inputs[0], entry=moved)
        bias = 0.0 if op.bias is None else float(op.bias[entry])
        if isinstance(op.map, Gather) and not bias and not op.drift:
            continue
        if not 1e-100 < abs(line.factor) < 1e100:
            return replace(line, factor=0.0)
        rate = total(line.rate, product(line.rate, gamma(op.drift + 4)), gamma(op.drift + 4))
        sizes = total(product(abs(line.factor), op.bias_size), abs(line.shift))
        line = replace(
            line,
            factor=line.factor * factor,
            shift=line.shift + line.factor * bias,
            rate=rate,
            error=total(line.error, product(2, rate, sizes)),
            only_moves=False,
        )


def _shared_cut(graph: Graph) -> _Cut | None:
    """Return the cut of two outputs that both follow one number, as [1 - p, p] does."""
    first, second = (_line(graph, graph.last, entry) for entry in (0, 1))
    same_number = (first.node, first.entry) == (second.node, second.entry)
    if not same_number or first.factor * second.factor >= 0:
        return None
    # The factors have opposite signs, so their difference does not cancel.
    lead = replace(
        second,
        factor=second.factor - first.factor,
        shift=second.shift - first.shift,
        rate=total(first.rate, second.rate, gamma(2)),
        error=total(first.error, second.error, gamma(2) * abs(second.shift - first.shift)),
        only_moves=False,
    )
    return lead.solve(_Cut(graph.last, 1, 0.0, 0.0))


def _through(node: Node, cut: _Cut) -> _Cut | None:
    """Express a cut of a rising function's output as one of its input."""
    low, high, inverse = _inverse(node.op)
    if not low < cut.low <= cut.high < high:
        return None
    ends = inverse(cut.low), inverse(cut.high)
    margin = PADDING * (1 + max(map(abs, ends)))
    # A softmax of two is the sigmoid of their difference.
    rival = cut.entry ^ 1 if isinstance(node.op, Softmax) else None
    return _Cut(node.inputs[0], cut.entry, ends[0] - margin, ends[1] + margin, cut.rising, rival)


_INVERSES: dict[str, tuple[float, float, Callable[[float], float]]] = {
    "sigmoid": (0.0, 1.0, lambda p: math.log(p) - math.log1p(-p)),
    "logsigmoid": (-math.inf, 0.0, lambda y: y - math.log(-math.expm1(y))),
    "tanh": (-1.0, 1.0, math.atanh),
    "hardsigmoid": (0.0, 1.0, lambda p: 6 * p - 3),
    "relu6": (0.0, 6.0, float),
}


def _inverse(op: Operator) -> tuple[float, float, Callable[[float], float]]:
    """Return the outputs between which a function that never falls rises, and its inverse there."""
    name = op.name if isinstance(op, Curve) else ""
    if isinstance(op, Softmax) and op.width == 2:
        name = "logsigmoid" if op.log else "sigmoid"
    if name == "clamp" and isinstance(op, Curve):
        limits = {key: float(value) for key, value in op.options}
        return limits.get("min", -math.inf), limits.get("max", math.inf), float
    if isinstance(op, Kink) and op.slopes[0] >= 0:
        return 0.0, math.inf, float
    return _INVERSES.get(name, (0.0, 0.0, float))
