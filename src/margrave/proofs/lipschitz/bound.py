"""A proved Lipschitz bound of any module that can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from margrave.graph.capture import capture
from margrave.graph.frozen import Graph
from margrave.proofs.lipschitz.analysis import Analysis
from margrave.threats.threat import Effort, check_effort


@dataclass(frozen=True)
class Entry:
    """One line of a ledger: an operator's own ``norm``, and the ``bound`` from the input to it."""

    layer: str
    operator: str
    norm: float
    bound: float


@dataclass(frozen=True)
class Bound:
    """``‖f(x) - f(x')‖ ≤ value · ‖x - x'‖`` for inputs of ``input_shape``, in exact arithmetic."""

    value: float
    input_shape: tuple[int, ...]
    ledger: tuple[Entry, ...] = field(repr=False)

    def __str__(self) -> str:
        width = max([5, *(len(entry.layer) for entry in self.ledger)])
        lines = [f"{'layer':<{width}}  {'operator':<12}  {'norm':>11}  {'bound':>11}"]
        lines += [
            f"{each.layer:<{width}}  {each.operator:<12}  {each.norm:>11.6g}  {each.bound:>11.6g}"
            for each in self.ledger
        ]
        return "\n".join([*lines, f"Proved l2 Lipschitz bound: {self.value:.6g}"])


def lipschitz_bound(
    model: nn.Module, input_shape: Sequence[int], *, effort: Effort = "default"
) -> Bound:
    """Prove an l2 Lipschitz bound of ``model`` in evaluation mode, or raise UnboundedError.

    ``input_shape`` is that of one example. The bound is the least of the product of verified
    norms, LipLT and ECLipsE-Fast; "complete" measures larger products of layers.

    >>> round(lipschitz_bound(nn.AvgPool2d(2), (1, 4, 4)).value, 6)
    0.5
    """
    check_effort(effort)
    with torch.autocast("cpu", enabled=False):
        return bound_of(Analysis(capture(model, input_shape), effort))


def bound_of(analysis: Analysis) -> Bound:
    graph, bounds = analysis.graph, analysis.bounds()
    ledger = tuple(
        Entry(node.name, node.op.kind, analysis.gains[index].norm, bounds[index])
        for index, node in enumerate(graph.nodes)
        if index == graph.last or _is_worth_a_line(graph, index, analysis.gains[index].norm)
    )
    return Bound(bounds[-1], graph.input_shape, ledger)


def _is_worth_a_line(graph: Graph, index: int, norm: float) -> bool:
    moves = graph.nodes[index].op.kind in ("input", "gather", "scale")
    return not (moves and abs(norm - 1) < 1e-9)
