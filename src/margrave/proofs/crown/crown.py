"""CROWN (Zhang et al., arXiv 1811.00866): one backward pass of linear bounds for each atom."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.verifier import Query, Verdicts

ENTRIES_AT_ONCE = 2**21
ATOMS_AT_ONCE = 128
# An example with more open clauses than this gets no search.
MOST_CLAUSES = 32


@dataclass(frozen=True)
class CROWN:
    """Spends ``operations`` an example on neurons' ranges, and proves a clause by one of its atoms.

    A subclass tightens the atoms that stay open, with ``steps`` of its own ``search``.
    """

    name: ClassVar[str] = "linear"
    operations: float
    steps: int = 0

    def search(
        self, network: RelaxedNetwork, rows: Tensor, needed: Tensor, device: torch.device
    ) -> Tensor:
        """Bound ``rows · δ`` from below, with one row an example. Stop once above ``needed``."""
        return torch.full_like(needed, -torch.inf)

    def verify(self, query: Query) -> Verdicts:
        network, outputs = query.bounds.relax(query.domain, self.operations)
        claim, width = query.property, outputs.shape[1]
        needed, wanted = claim.needed(outputs), query.wanted[:, claim.clauses]
        changes = torch.full_like(needed, -torch.inf)
        # Each example has its own atoms, filled up with others to the longest list.
        listed = wanted.byte().topk(int(wanted.sum(1).max()), sorted=False).indices
        at_once = 1 + ENTRIES_AT_ONCE // (len(wanted) * max(n.size for n in network.graph.nodes))
        for atoms in listed.split(at_once, 1) if wanted.any() else ():
            rows = claim.dense_rows(torch.arange(len(wanted))[:, None], atoms, width)
            changes.scatter_(1, atoms, network.lowest(network.graph.last, rows))

        def open_clauses() -> Tensor:
            return query.wanted & ~(claim.by_clause(changes - needed) > 0)

        def tighten(chosen: Tensor) -> None:
            for part in chosen.nonzero().split(ATOMS_AT_ONCE) if chosen.any() else ():
                examples, atoms = part.T
                rows, goals = claim.dense_rows(examples, atoms, width), needed[examples, atoms]
                found = self.search(network.take(examples), rows, goals, query.device)
                changes[examples, atoms] = found.maximum(changes[examples, atoms])

        # An example is lost with its hardest clause, so the others wait for that one.
        left, hardness = open_clauses(), -claim.by_clause(-(changes / needed).nan_to_num(0.0))
        hardest = hardness.where(left, -torch.inf).argmax(1, keepdim=True)
        first = left[:, claim.clauses] & (claim.clauses == hardest)
        first &= left.sum(1, keepdim=True) <= MOST_CLAUSES
        # No search can prove an atom that fails at a point of the domain.
        first &= (needed < 0) | ~query.domain.holds_anchor[:, None]
        tighten(first)
        rest = open_clauses()[:, claim.clauses]
        tighten(rest & (first & ~rest).any(1, keepdim=True))
        return Verdicts(claim.by_clause(changes - needed))
