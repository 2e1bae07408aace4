"""A network with linear bounds in place of its nonlinear operators, valid on one domain.

Everything is stated for δ, the exact value of a node at the changed input less its computed value
at the domain's anchor. So biases drop out, and a node's rounding is charged once, where it arises.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from margrave.graph.frozen import Graph
from margrave.graph.operators import Affine, Concat
from margrave.graph.rounding import lengths
from margrave.proofs.crown.activations import Relaxation, ReLURelaxation, dot
from margrave.proofs.domain import Domain
from margrave.proofs.lipschitz.gains import Gain
from margrave.proofs.walk import rows_at_input

Record = TypeVar("Record", Domain, Relaxation)


@dataclass(frozen=True)
class RelaxedNetwork:
    """What is known of each node, with one row an example.

    ``reach`` bounds ‖δ‖. Passing a row c back through a node costs at most ``‖c‖ · slack`` in
    rounding. ``ranges`` bound the entries of δ at the nodes that have no linear bounds.
    """

    graph: Graph
    gains: list[Gain]
    domain: Domain
    reach: list[Tensor]
    slack: list[Tensor]
    relaxations: dict[int, Relaxation]
    ranges: dict[int, tuple[Tensor, Tensor]]

    @property
    def relus(self) -> dict[int, ReLURelaxation]:
        return {i: r for i, r in self.relaxations.items() if isinstance(r, ReLURelaxation)}

    def take(self, examples: Any, dtype: torch.dtype = torch.float64) -> "RelaxedNetwork":
        """Select examples. Any type but float64 is for searching, and proves nothing."""

        def pick(values: Tensor) -> Tensor:
            return values[examples].to(dtype)

        def picked(record: Record) -> Record:
            given = {field.name: getattr(record, field.name) for field in fields(record)}
            rows: dict[str, Any] = {k: pick(v) for k, v in given.items() if torch.is_tensor(v)}
            return replace(record, **rows)

        return replace(
            self,
            domain=picked(self.domain),
            reach=[pick(each) for each in self.reach],
            slack=[pick(each) for each in self.slack],
            relaxations={index: picked(each) for index, each in self.relaxations.items()},
            ranges={index: (pick(low), pick(high)) for index, (low, high) in self.ranges.items()},
        )

    def lowest(
        self, target: int, rows: Tensor, alphas: Mapping[int, Tensor] | None = None
    ) -> Tensor:
        """Bound ``rows · δ`` at ``target`` from below, for ``(examples, count, size)`` rows."""
        bound = rows.new_zeros(rows.shape[:2])

        def rule(index: int, rows: Tensor) -> list[Tensor]:
            nonlocal bound
            parts, offset = self.backward(index, rows, (alphas or {}).get(index))
            bound = bound + offset
            return parts

        if (on_input := rows_at_input(self.graph, target, rows, rule)) is not None:
            bound = bound + self.domain.lowest(on_input)
        return bound.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def backward(
        self, index: int, rows: Tensor, alphas: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Return rows for the node's inputs, and the constant that completes the lower bound."""
        node = self.graph.nodes[index]
        offset = rows.new_zeros(())
        if rows.dtype == torch.float64:
            offset = -lengths(rows) * self.slack[index][:, None]
        if isinstance(node.op, Affine):
            return [node.op.map.adjoint(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])], offset
        if isinstance(node.op, Concat):
            return list(rows.split([self.graph.nodes[i].size for i in node.inputs], 2)), offset
        if index not in self.relaxations:
            return [rows, rows], offset
        if lines := self.relaxations[index].backward(rows, alphas):
            return [lines[0]], offset + lines[1]
        low, high = self.ranges[index]
        by_range = dot(rows.clamp(min=0), low) + dot(rows.clamp(max=0), high)
        return [], offset + by_range.maximum(-lengths(rows) * self.reach[index][:, None])
