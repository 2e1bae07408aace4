"""LipLT's diagonal multipliers for one residual block, Hx + Gσ(Wx + b).

For any positive diagonal T the block is bounded by ‖H + cGW‖ + r · ‖G T½‖ · ‖T^-½ W‖.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from margrave.graph.operators import Curve, Kink, Nonlinear
from margrave.graph.rounding import UNIT, length, product, total
from margrave.proofs.lipschitz.gains import split_slope
from margrave.proofs.lipschitz.linearised import Linearised, Rows
from margrave.proofs.lipschitz.liplt import Shortcut

WIDEST = 512


def diagonal(weight: Tensor, q: Tensor) -> Tensor:
    """Return SLL's choice, T_ii = Σ_j |W Wᵀ|_ij q_j / q_i. With q = 1 it is AOL's."""
    return (weight @ weight.T).abs() @ q / q


def block_bound(linear: Rows, outer: Rows, inner: Rows, rest: float, multiplier: Tensor) -> float:
    """``linear`` is H + cGW, ``outer`` G, ``inner`` W and ``rest`` r. Both norms are measured."""
    root = multiplier.clamp(min=1e-12 * float(multiplier.max())).sqrt()
    if not (root.isfinite() & (root > 0)).all():
        return float("inf")
    halves = _scaled(outer, root).norm(), _scaled(inner, 1 / root[:, None]).norm()
    return total(linear.norm(), product(rest, *halves))


def _scaled(rows: Rows, factors: Tensor) -> Rows:
    values = rows.values * factors
    carried = product(rows.error, float(factors.max()))
    return Rows(values, total(carried, product(4 * UNIT, length(values))))


def residual_shortcuts(network: Linearised) -> Iterator[Shortcut]:
    """Try the AOL and SLL choices on each small block. The spectral one is plain LipLT."""
    nodes = network.graph.nodes
    for start, end in pairwise(sorted(network.graph.cut_nodes)):
        inside = [i for i in range(start + 1, end) if isinstance(nodes[i].op, Nonlinear)]
        if len(inside) != 1 or max(node.size for node in nodes[start : end + 1]) > WIDEST:
            continue
        (middle,) = inside
        op = nodes[middle].op
        if not isinstance(op, Kink | Curve):
            continue
        linear, outer = network.between(start, end), network.between(middle, end)
        inner = network.between(start, nodes[middle].inputs[0])
        if not (linear and outer and inner):
            continue
        rest = split_slope(op, network.gains[middle])[1]
        ones = torch.ones(len(inner.values), dtype=torch.float64)
        # This q evens out each unit's weight in and its weight out.
        balance = outer.values.norm(dim=0) / inner.values.norm(dim=1)
        for q in (ones, balance.nan_to_num(1.0, 1.0).clamp(min=1e-100)):
            gain = block_bound(linear, outer, inner, rest, diagonal(inner.values, q))
            yield Shortcut(start, end, gain)
