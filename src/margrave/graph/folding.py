"""Merge scalings and shifts into the weights beside them, so that they are measured together."""

from dataclasses import replace

from torch import Tensor

from margrave.graph.frozen import Graph, Node, pruned
from margrave.graph.maps import Scale
from margrave.graph.operators import Affine
from margrave.graph.rounding import product, total

ROUNDINGS_PER_MERGE = 4


def steps_of(node: Node) -> tuple[Affine, ...]:
    """Return the affine operators that the model runs for this node, in order."""
    return node.steps or ((node.op,) if isinstance(node.op, Affine) else ())


def folded(graph: Graph) -> Graph:
    """Return the same function in fewer nodes. A scaling prefers the layer before it."""
    for merge in (_into_earlier, _into_later):
        nodes = list(graph.nodes)
        for index, node in enumerate(nodes):
            if not isinstance(node.op, Affine) or len(graph.readers[node.inputs[0]]) > 1:
                continue
            before = nodes[node.inputs[0]]
            if isinstance(before.op, Affine) and (op := merge(before.op, node.op)):
                name = before.name if merge is _into_earlier else node.name
                steps = steps_of(before) + steps_of(node)
                nodes[index] = Node(op, before.inputs, node.size, name, steps)
        graph = replace(graph, nodes=pruned(nodes, graph.last))
    return graph


def _into_earlier(first: Affine, second: Affine) -> Affine | None:
    if not isinstance(second.map, Scale):
        return None
    factor = second.map.factor
    # One factor for all entries has an exact norm as it is, and shared kernels stay recognisable.
    if factor.ndim or isinstance(first.map, Scale):
        merged = first.map.scaled(factor, inputs=False)
    else:
        merged = first.map if factor == 1 else None
    return replace(_composed(first, second), map=merged) if merged else None


def _into_later(first: Affine, second: Affine) -> Affine | None:
    if not isinstance(first.map, Scale) or not first.map.factor.ndim:
        return None
    merged = second.map.scaled(first.map.factor, inputs=True)
    return replace(_composed(first, second), map=merged) if merged else None


def _composed(first: Affine, second: Affine) -> Affine:
    """Return ``second`` with the bias and the error terms of ``second(first(x))``."""
    drift = first.drift + second.drift + ROUNDINGS_PER_MERGE
    if first.bias is None:
        return replace(second, drift=drift)
    bias: Tensor = second(first.bias[None])[0]
    size = total(product(second.map.magnitude, first.bias_size), second.bias_size)
    return Affine(second.map, bias, size, drift + second.map.terms)
