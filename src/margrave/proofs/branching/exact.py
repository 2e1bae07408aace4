"""The float64 bounds that close a domain. The rest of the package only chooses their parameters.

They hold for any parameters: slopes, multipliers and weights are clamped here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from margrave.graph.operators import Kink
from margrave.graph.rounding import TINY, gamma, lengths
from margrave.proofs.crown.activations import ReLURelaxation, dot
from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.property import Property
from margrave.proofs.walk import rows_at_input

ByNode = Mapping[int, Tensor]


def kinks(network: RelaxedNetwork) -> dict[int, ReLURelaxation]:
    """Return the layers whose neurons can be split: ReLU, its leaky forms and abs."""
    return {index: each for index, each in network.relus.items() if isinstance(each.op, Kink)}


@dataclass(frozen=True)
class Clauses:
    """One example's clauses: ``(clauses, atoms, outputs)`` rows, and their offsets.

    A shorter clause repeats its atoms up to the length of the longest.
    """

    rows: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, claim: Property, example: int, wanted: Tensor, outputs: int) -> "Clauses":
        """Take the clauses whose numbers are ``wanted``. Each needs at least one atom."""
        own = [(claim.clauses == clause).nonzero()[:, 0] for clause in wanted]
        places = torch.arange(max(map(len, own)))
        atoms = torch.stack([each[places % len(each)] for each in own])
        rows = claim.dense_rows(torch.tensor(example), atoms, outputs)
        return cls(rows, claim.offsets[example, atoms])

    def needed(self, clauses: Tensor, outputs: Tensor) -> Tensor:
        """Return what each atom's change must exceed, for one clause and anchor in each row."""
        atoms = torch.arange(self.rows.shape[1])
        return Property(self.rows[clauses], self.offsets[clauses], atoms).needed(outputs)

    def values(self, outputs: Tensor) -> Tensor:
        """Return the largest atom of each clause, as ``(points, clauses)``."""
        rows, offsets = self.rows.to(outputs), self.offsets.to(outputs)
        return (torch.einsum("po,cao->pca", outputs, rows) + offsets).amax(2)


def mixed(rows: Tensor, needed: Tensor, weights: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of a weighted mean of each clause's atoms, and what its change must exceed.

    Where a mean is positive, so is an atom. That proves clauses of which no single atom holds
    throughout. ``reach`` bounds the change of the outputs.
    """
    weights = weights.nan_to_num(0.0).clamp(1e-12, 1)
    weights = weights / weights.sum(1, keepdim=True)
    sizes = lengths(rows) * reach[:, None] + needed.abs()
    rounding = gamma(4 * rows.shape[1] + 8) * (weights * sizes).sum(1) + TINY
    return (weights[:, :, None] * rows).sum(1), (weights * needed).sum(1) + rounding


def linear_bound(
    network: RelaxedNetwork, rows: Tensor, alphas: ByNode, multipliers: ByNode
) -> tuple[Tensor, Tensor]:
    """Return w and b with ``rows · δ(output) - Σ multipliers · z ≥ w · δ(input) + b``.

    z is the input of a layer, not its change. Rows are ``(examples, count, size)``.
    """
    constant = rows.new_zeros(rows.shape[:2])

    def rule(index: int, rows: Tensor) -> list[Tensor]:
        nonlocal constant
        parts, offset = network.backward(index, rows, alphas.get(index))
        if (signed := multipliers.get(index)) is not None:
            # The node's slack covers a few operations on each entry of z, and their sum. Earlier
            # nodes charge their own rounding on the rows that include the multipliers.
            rounding = lengths(signed) * network.slack[index][:, None]
            offset = offset - dot(signed, network.relaxations[index].centre) - rounding
            parts = [parts[0] - signed]
        constant = constant + offset
        return parts

    graph = network.graph
    on_input = rows_at_input(graph, graph.last, rows, rule)
    if on_input is None:
        on_input = rows.new_zeros(*rows.shape[:2], graph.nodes[0].size)
    return on_input, constant


def lowest_under_splits(
    network: RelaxedNetwork, rows: Tensor, signs: ByNode, alphas: ByNode, betas: ByNode
) -> Tensor:
    """Bound ``rows · δ`` where ``sign · z ≥ 0`` for every neuron, with one row an example.

    There ``f ≥ f - Σ β · sign · z`` for all β ≥ 0 (Wang et al., arXiv 2103.06624).
    """
    layers = dict(network.relaxations)
    for index, sign in signs.items():
        layer = layers[index]
        # Both children keep z = 0, which is the change -centre exactly.
        low = torch.where(sign > 0, layer.low.maximum(-layer.centre), layer.low)
        high = torch.where(sign < 0, layer.high.minimum(-layer.centre), layer.high)
        layers[index] = replace(layer, low=low, high=high)
    on_input, constant = linear_bound(
        replace(network, relaxations=layers),
        rows[:, None],
        {index: each[:, None] for index, each in alphas.items()},
        {index: (betas[index].clamp(min=0) * sign)[:, None] for index, sign in signs.items()},
    )
    return known((constant + network.domain.lowest(on_input))[:, 0])


def known(bounds: Tensor) -> Tensor:
    """Let a bound that overflowed, or is NaN, prove nothing."""
    return bounds.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
