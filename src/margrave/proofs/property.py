"""What is to be proved about a graph's outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.rounding import TINY, gamma


@dataclass(frozen=True)
class Property:
    """For each example: every clause holds. A clause holds where any one of its atoms does.

    An atom is ``row · outputs + offset > 0``. ``rows`` are ``(examples, atoms, outputs)`` and
    ``offsets`` are ``(examples, atoms)``, in float64. ``clauses`` gives each atom's clause.
    Sparse rows list only some coefficients, and ``columns``, of their shape, says whose.
    Those of one column are added, so they must add without rounding.
    """

    rows: Tensor
    offsets: Tensor
    clauses: Tensor
    columns: Tensor | None = None

    @classmethod
    def robustness(cls, labels: Tensor, classes: int, margins: Tensor) -> "Property":
        """Clause j says that the label's logit beats that of class j by more than the margin."""
        rivals = torch.arange(classes)
        columns = torch.stack(torch.broadcast_tensors(labels[:, None], rivals), 2)
        rows = margins.new_tensor([1.0, -1.0]).expand(columns.shape)
        return cls(rows, -margins[:, None].expand(-1, classes), rivals, columns)

    def dense_rows(self, examples: Tensor, atoms: Tensor, outputs: int) -> Tensor:
        """Return the whole rows of these atoms. The two indices broadcast."""
        rows = self.rows[examples, atoms]
        if self.columns is None:
            return rows
        zeros = rows.new_zeros(*rows.shape[:-1], outputs)
        return zeros.scatter_add_(-1, self.columns[examples, atoms], rows)

    def needed(self, outputs: Tensor) -> Tensor:
        """Return what ``row · (change from outputs)`` must exceed for each atom to hold."""
        values = outputs[:, None].expand(-1, len(self.clauses), -1)
        terms = self.rows * (values if self.columns is None else values.gather(2, self.columns))
        rounding = gamma(2 * terms.shape[2] + 4) * (terms.abs().sum(2) + self.offsets.abs()) + TINY
        return rounding - terms.sum(2) - self.offsets

    def by_clause(self, values: Tensor) -> Tensor:
        """Reduce ``(examples, atoms)`` values to the largest of each clause, ignoring NaN."""
        best = values.new_full((len(values), int(self.clauses.max()) + 1), -torch.inf)
        known = values.masked_fill(values.isnan(), -torch.inf)
        return best.scatter_reduce_(1, self.clauses.expand(values.shape), known, "amax")
