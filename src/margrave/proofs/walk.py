"""The backward walk over a graph, which CROWN, SDP-CROWN, the reduction and LipLT share."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from margrave.graph.frozen import Graph

Rows = TypeVar("Rows")
Rule = Callable[[int, Rows], Sequence[Rows]]
Join = Callable[[Rows, Rows], Rows]


def walk_backward(
    graph: Graph, target: int, rows: Rows, rule: Rule[Rows], join: Join[Rows] = operator.add
) -> Iterator[tuple[int, Rows]]:
    """Carry ``rows`` from ``target`` towards the input, and yield what reaches each node.

    ``rule(index, rows)`` gives the rows of a node's inputs, or none to end the path there.
    ``join`` adds what reaches a node along two paths. A node is yielded before its rule runs.
    """
    pending = {target: rows}
    while pending:
        index = max(pending)
        rows, sources = pending.pop(index), graph.nodes[index].inputs
        yield index, rows
        for source, part in zip(sources, rule(index, rows) if sources else (), strict=False):
            pending[source] = join(pending[source], part) if source in pending else part


def rows_at_input(
    graph: Graph, target: int, rows: Rows, rule: Rule[Rows], join: Join[Rows] = operator.add
) -> Rows | None:
    """Walk all the way. Return what reaches the input, or None if every path ends before it."""
    walk = walk_backward(graph, target, rows, rule, join)
    return next((reached for index, reached in walk if index == 0), None)
