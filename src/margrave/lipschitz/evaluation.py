"""How far floating-point evaluation can be from exact arithmetic, node by node."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from margrave.graph.frozen import Graph, Node
from margrave.graph.operators import Concat, Curve, Pool
from margrave.graph.rounding import TINY, UNIT
from margrave.lipschitz.gains import Gain
from margrave.lipschitz.liplt import Shortcut, by_end


def local_error(node: Node, gain: Gain, size: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Bound the error that a node adds to inputs of norm ``size``; infinite if it may overflow."""
    limits = torch.finfo(dtype)
    unit, root = limits.eps / 2, math.sqrt(node.size)
    underflow, peak = gain.terms * limits.tiny, size * max(1.0, gain.magnitude) + gain.offset
    if isinstance(node.op, Pool) and node.op.power and dtype != torch.float64:
        underflow, peak = underflow ** (1 / node.op.power), peak**node.op.power
    # A jump counts at the example and at the changed input.
    jump = 2 * node.op.jump if isinstance(node.op, Curve) else 0.0
    error = gain.rate(unit) * size + gain.floor(unit) + root * (underflow + jump) + TINY
    return torch.where(peak < limits.max / 2, error * (1 + 16 * UNIT), math.inf)


def evaluation_errors(
    graph: Graph,
    gains: Sequence[Gain],
    shortcuts: Sequence[Shortcut],
    sizes: Sequence[Tensor],
    dtype: torch.dtype = torch.float64,
) -> list[Tensor]:
    """Bound each node's error, given the norms of the nodes' values, one for each example."""
    endings = by_end(shortcuts)
    errors = [torch.zeros_like(sizes[0])]
    added = list(errors)

    def carried(index: int, earlier: list[Tensor]) -> Tensor:
        parts = torch.stack(earlier)
        joined = parts.norm(dim=0) if isinstance(graph.nodes[index].op, Concat) else parts.sum(0)
        return (gains[index].norm * joined + added[index]) * (1 + (16 + len(parts)) * UNIT)

    for index, node in enumerate(graph.nodes[1:], 1):
        size = torch.stack([sizes[each] + errors[each] for each in node.inputs]).sum(0)
        added.append(local_error(node, gains[index], size, dtype))
        error = carried(index, [errors[each] for each in node.inputs])
        for shortcut in endings.get(index, ()):
            # The block passes on the error that it receives, and adds what arises inside it.
            inside: dict[int, Tensor] = {}
            for each in range(shortcut.start + 1, index + 1):
                sources = graph.nodes[each].inputs
                inside[each] = carried(each, [inside.get(i, errors[0]) for i in sources])
            passed = (shortcut.gain * errors[shortcut.start] + inside[index]) * (1 + 8 * UNIT)
            error = torch.fmin(error, passed)
        errors.append(error.nan_to_num(math.inf, math.inf))
    return errors
