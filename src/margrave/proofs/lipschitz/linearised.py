"""The network with each activation replaced by its middle slope, applied to many vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.frozen import Graph
from margrave.graph.operators import Affine, Concat, Nonlinear
from margrave.graph.rounding import TINY, UNIT, length, product, total
from margrave.proofs.lipschitz.gains import Gain, split_slope
from margrave.proofs.lipschitz.matrices import spectral_norm
from margrave.proofs.walk import walk_backward


@dataclass(frozen=True)
class Rows:
    """A computed matrix, within ``error`` of the exact one in the Frobenius norm."""

    values: Tensor
    error: float = 0.0

    @classmethod
    def identity(cls, size: int) -> "Rows":
        return cls(torch.eye(size, dtype=torch.float64))

    def norm(self) -> float:
        return total(spectral_norm(self.values), self.error)

    def __add__(self, other: "Rows") -> "Rows":
        values = self.values + other.values
        return Rows(values, total(self.error, other.error, product(2 * UNIT, length(values))))


@dataclass(frozen=True)
class Linearised:
    graph: Graph
    gains: list[Gain]

    def slope(self, index: int) -> float:
        """The node's factor: its middle slope if it is nonlinear, or else its norm."""
        op, gain = self.graph.nodes[index].op, self.gains[index]
        return split_slope(op, gain)[0] if isinstance(op, Nonlinear) else gain.norm

    def backward(self, target: int, rows: Rows) -> Iterator[tuple[int, Rows]]:
        """Yield ``rows`` times the map from each earlier node to ``target``, latest first."""

        def rule(index: int, rows: Rows) -> list[Rows]:
            node = self.graph.nodes[index]
            if not self.slope(index):
                return []
            if isinstance(node.op, Concat):
                sizes = [self.graph.nodes[source].size for source in node.inputs]
                return [Rows(part, rows.error) for part in rows.values.split(sizes, 1)]
            return [self._through(index, rows, backwards=True)] * len(node.inputs)

        return walk_backward(self.graph, target, rows, rule)

    def forward(self, source: int, rows: Rows) -> Iterator[tuple[int, Rows]]:
        """Yield the images of ``rows`` at each later node that ``source`` reaches."""
        live = {source: rows}
        for index in range(source + 1, len(self.graph.nodes)):
            node = self.graph.nodes[index]
            given = [live[each] for each in node.inputs if each in live]
            if given and self.slope(index):
                if isinstance(node.op, Concat):
                    blank = given[0].values.new_zeros(len(given[0].values), 1)
                    parts = [
                        live[i].values if i in live else blank.expand(-1, self.graph.nodes[i].size)
                        for i in node.inputs
                    ]
                    rows = Rows(torch.cat(parts, 1), total(*(each.error for each in given)))
                else:
                    rows = self._through(index, sum(given[1:], given[0]), backwards=False)
                live[index] = rows
                yield index, rows
            live = {i: each for i, each in live.items() if self.graph.readers[i][-1:] > [index]}

    def between(self, source: int, target: int) -> Rows | None:
        """Return the matrix from ``source`` to ``target``, or None where it is zero."""
        for index, rows in self.backward(target, Rows.identity(self.graph.nodes[target].size)):
            if index <= source:
                return rows if index == source else None
        return None

    def _through(self, index: int, rows: Rows, *, backwards: bool) -> Rows:
        op, slope = self.graph.nodes[index].op, self.slope(index)
        if isinstance(op, Affine):
            values = _in_parts(op.map.adjoint if backwards else op.map, rows.values)
            rate = self.gains[index].rate()
        elif isinstance(op, Nonlinear):
            values, rate = rows.values * slope, product(2 * UNIT, abs(slope))
        else:
            return rows
        carried = product(abs(slope), rows.error)
        return Rows(values, total(carried, product(rate, length(rows.values)), TINY))


def _in_parts(apply: Callable[[Tensor], Tensor], rows: Tensor, step: int = 512) -> Tensor:
    """A float64 convolution unfolds its whole batch at once."""
    first = apply(rows[:step])
    if len(rows) <= step:
        return first
    result = first.new_empty(len(rows), first.shape[1])
    result[:step] = first
    for start in range(step, len(rows), step):
        result[start : start + step] = apply(rows[start : start + step])
    return result
