"""LipLT (Fazlyab et al., arXiv 2310.00116) on a general graph.

Each activation is c·x plus an r-Lipschitz rest. With N(s, t) the norm of the linear part from
node s to node t, and d any cut node before t, the bounds m satisfy

    m[t] ≤ N(d, t) · m[d] + Σ N(j, t) · r[j] · m[input of j]    over activations j after d.

Any upper bound may stand in for an N, so measured products and the product of norms mix freely.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from margrave.graph.frozen import Graph
from margrave.graph.operators import Nonlinear
from margrave.graph.rounding import product, total
from margrave.proofs.lipschitz.gains import joined, split_slope
from margrave.proofs.lipschitz.linearised import Linearised

# Products span at most this many cut nodes. With ReLU a longer one would weigh 2^-16.
WINDOW = 16

Reach = list[dict[int, float]]


@dataclass(frozen=True)
class Shortcut:
    """Node ``end`` is a function of node ``start`` alone, with Lipschitz bound ``gain``."""

    start: int
    end: int
    gain: float
    linear: bool = False


def product_starts(graph: Graph) -> set[int]:
    """Return the nodes at which products start: the input, activations and forking cut nodes."""
    forks = {index for index in graph.cut_nodes if len(graph.readers[index]) > 1}
    return {0} | forks | {i for i, n in enumerate(graph.nodes) if isinstance(n.op, Nonlinear)}


def by_end(shortcuts: Iterable[Shortcut]) -> dict[int, list[Shortcut]]:
    table: dict[int, list[Shortcut]] = {}
    for shortcut in shortcuts:
        table.setdefault(shortcut.end, []).append(shortcut)
    return table


def linear_reach(
    network: Linearised, shortcuts: Sequence[Shortcut], measured: Mapping[int, Mapping[int, float]]
) -> Reach:
    """Return N(s, t) as ``reach[t][s]``, for the recent starts s that reach t at all."""
    graph, starts, endings = network.graph, product_starts(network.graph), by_end(shortcuts)
    reach: Reach = []
    cuts: list[int] = []
    for index, node in enumerate(graph.nodes):
        oldest = cuts[-WINDOW] if len(cuts) >= WINDOW else 0
        slope = abs(network.slope(index))
        sources = {s for i in node.inputs for s in reach[i] if s >= oldest} if slope else set()
        row = {
            s: product(slope, joined(node.op, [reach[i].get(s, 0.0) for i in node.inputs]))
            for s in sources
        }
        for shortcut in endings.get(index, ()):
            for s in sources & reach[shortcut.start].keys() if shortcut.linear else ():
                row[s] = min(row[s], product(shortcut.gain, reach[shortcut.start][s]))
        for middle, norm in measured.get(index, {}).items():
            passing = reach[middle] if middle in graph.cut_nodes else {middle: 1.0}
            for s in sources & passing.keys():
                row[s] = min(row[s], product(norm, passing[s]))
        if index in starts:
            row[index] = 1.0
            if index in graph.cut_nodes:
                cuts.append(index)
        reach.append(row)
    return reach


def node_bounds(network: Linearised, shortcuts: Sequence[Shortcut], reach: Reach) -> list[float]:
    """Bound the Lipschitz constant of every node. With ``reach`` empty, by products of norms."""
    graph, endings = network.graph, by_end(shortcuts)
    bounds = [1.0]
    for index, node in enumerate(graph.nodes[1:], 1):
        best = product(network.gains[index].norm, joined(node.op, [bounds[i] for i in node.inputs]))
        for shortcut in endings.get(index, ()):
            best = min(best, product(shortcut.gain, bounds[shortcut.start]))
        rests = 0.0
        for s in sorted(reach[index], reverse=True) if reach else ():
            if s < index and s in graph.cut_nodes:
                best = min(best, total(rests, product(reach[index][s], bounds[s])))
            rests = total(rests, product(reach[index][s], rest_bound(network, bounds, s)))
        bounds.append(best)
    return bounds


def rest_bound(network: Linearised, bounds: Sequence[float], index: int) -> float:
    """Bound the Lipschitz constant of what the linear part leaves out at a node."""
    node = network.graph.nodes[index]
    if not isinstance(node.op, Nonlinear):
        return 0.0
    return product(split_slope(node.op, network.gains[index])[1], bounds[node.inputs[0]])
