"""Lower bounds that carry an l2 term: ``d + c·δ - q‖δ - v‖²`` at each node.

This extends the l2 offsets of SDP-CROWN (Chiu et al., arXiv 2506.06665), which pay for the term
at every layer with that layer's radius. Here it may travel on. Through a linear map A, with v at
the output the image of v at the input, c becomes Aᵀc and q becomes q‖A‖². Through ReLUs, any new
(g, q') will do, at the price of a minimum that splits into one-dimensional quadratics. So the
part of a change that a layer discards, or that a ReLU folds back, is not available again later.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.operators import Affine
from margrave.graph.rounding import UNIT, gamma, lengths
from margrave.proofs.crown.activations import ReLURelaxation
from margrave.proofs.crown.ascent import Ascent
from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.walk import rows_at_input

_Carried = tuple[Tensor, Tensor]  # c and q.


@dataclass(frozen=True)
class _Parameters:
    """The parameters of one layer of ReLUs.

    g is ``slopes * c + rows``, and ``centre`` shifts the output's v. ``added`` is the logarithm of
    what joins q, and ``paid`` the logit of the share of it that is paid for at once.
    """

    slopes: Tensor
    rows: Tensor
    centre: Tensor
    added: Tensor
    paid: Tensor


class SDPCROWN(Ascent):
    name = "quadratic"

    def start(self, network: RelaxedNetwork, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Begin at the linearisation around the anchor, with v its worst change."""
        graph, relus, norms = network.graph, network.relus, {}

        def rule(index: int, c: Tensor) -> list[Tensor]:
            norms[index] = c.norm(dim=2)
            if relu := relus.get(index):
                return [relu.rotated(relu.rotated(c) * _own_slopes(relu)[:, None])]
            return network.backward(index, c)[0]

        c, domain = rows_at_input(graph, graph.last, rows[:, None], rule), network.domain
        worst = domain.steepest(torch.zeros_like(domain.low[:, None]) if c is None else c)[:, 0]
        values, rates = [worst], [0.1 * _per_entry(network.reach[0][:, None], worst)]
        for index, relu in relus.items():
            size = norms.get(index, rows.new_ones(len(rows), 1)).clamp(min=1e-12)
            reach = network.reach[graph.nodes[index].inputs[0]][:, None].clamp(min=1e-12)
            zeros, one = torch.zeros_like(relu.centre), torch.ones_like(size)
            added = (0.3 * size / reach / len(relus)).log()
            values += [_own_slopes(relu), zeros, zeros, added, -6 * one]
            rates += [zeros + 0.05, 0.05 * _per_entry(size, zeros)]
            rates += [0.05 * _per_entry(reach, zeros), 0.2 * one, 0.4 * one]
        return torch.cat(values, 1), torch.cat(rates, 1)

    def bound(self, network: RelaxedNetwork, rows: Tensor, parameters: Tensor) -> Tensor:
        graph, relus = network.graph, network.relus
        sizes = [n for relu in relus.values() for n in (*[relu.centre.shape[1]] * 3, 1, 1)]
        first, *rest = parameters.split([graph.nodes[0].size, *sizes], 1)
        free = {index: _Parameters(*rest[5 * i : 5 * i + 5]) for i, index in enumerate(relus)}
        centres = _centres(network, first, free)
        nothing, terms = rows.new_zeros(len(rows), 1), list[Tensor]()

        def rule(index: int, carried: _Carried) -> list[_Carried]:
            (c, q), node = carried, graph.nodes[index]
            if index in relus:
                c, q, cost = _through_relus(network, index, c, q, centres, free[index])
                share, source = free[index].paid.sigmoid(), node.inputs[0]
                c, price = _paid(network, source, c, q * share, centres[source])
                terms.extend([cost, price])
                return [(c, q * (1 - share) + 4 * UNIT * q)]
            if isinstance(node.op, Affine):
                terms.append(_drift(network, index, q, centres))
                q = q * (network.gains[index].norm ** 2 * (1 + 8 * UNIT))
            else:
                (c, price), q = _paid(network, index, c, q, centres[index]), nothing
                terms.append(price)
            parts, offset = network.backward(index, c[:, None])
            terms.append(offset.expand(len(rows), 1))
            return [(part[:, 0], q) for part in parts]

        def join(one: _Carried, other: _Carried) -> _Carried:
            return one[0] + other[0], (one[1] + other[1]) * (1 + 4 * UNIT)

        if on_input := rows_at_input(graph, graph.last, (rows, nothing), rule, join):
            c, price = _paid(network, 0, *on_input, centres[0])
            terms += [price, network.domain.lowest(c[:, None], iterations=5)]
        stacked = torch.cat(terms, 1)
        bound = stacked.sum(1) - gamma(len(terms) + 2) * stacked.detach().abs().sum(1)
        return bound.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def _per_entry(norms: Tensor, like: Tensor) -> Tensor:
    return (norms / like.shape[1] ** 0.5).expand(like.shape)


def _own_slopes(relu: ReLURelaxation) -> Tensor:
    return torch.where(relu.centre > 0, 1.0, relu.slope)


def _centres(network: RelaxedNetwork, first: Tensor, free: dict[int, _Parameters]) -> list[Tensor]:
    """Return v at every node. It is free, except after a linear map."""
    centres, relus = [first], network.relus
    for index, node in enumerate(network.graph.nodes[1:], 1):
        given = [centres[source] for source in node.inputs]
        if isinstance(node.op, Affine):
            centres.append(node.op.map(given[0]))
        elif relu := relus.get(index):
            moved = relu.rotated(given[0]) * _own_slopes(relu) + free[index].centre
            centres.append(relu.rotated(moved))
        elif index in network.relaxations:
            centres.append(first.new_zeros(len(first), node.size))
        else:
            centres.append(node.op(*given))
    return centres


def _span(network: RelaxedNetwork, index: int, centre: Tensor) -> Tensor:
    """Bound ‖δ - v‖."""
    return (network.reach[index] + lengths(centre))[:, None]


def _paid(
    network: RelaxedNetwork, index: int, c: Tensor, q: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Remove the l2 term, using -‖δ - v‖² ≥ 2v·δ - reach² - ‖v‖²."""
    reach = network.reach[index][:, None]
    price = q * (reach**2 + v.square().sum(1, keepdim=True))
    if c.dtype == torch.float64:
        price = price * (1 + gamma(c.shape[1] + 32)) + 4 * UNIT * lengths(c)[:, None] * reach
    return c + 2 * q * v, -price


def _drift(network: RelaxedNetwork, index: int, q: Tensor, centres: list[Tensor]) -> Tensor:
    """Charge the l2 term for the rounding of a node's clean value and of its v."""
    if q.dtype != torch.float64:
        return torch.zeros_like(q)
    source, gain = network.graph.nodes[index].inputs[0], network.gains[index]
    error = (network.slack[index] + gain.rate() * lengths(centres[source]))[:, None]
    spans = gain.norm * _span(network, source, centres[source]) + _span(
        network, index, centres[index]
    )
    return -2 * q * error * (spans + error)


def _through_relus(
    network: RelaxedNetwork,
    index: int,
    c: Tensor,
    q: Tensor,
    centres: list[Tensor],
    free: _Parameters,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return g, q' and the least of ``c·Δ - q‖Δ - w‖² - g·δ + q'‖δ - v‖²``, where δ causes Δ."""
    relu, source = network.relus[index], network.graph.nodes[index].inputs[0]
    v, w, c = relu.rotated(centres[source]), relu.rotated(centres[index]), relu.rotated(c)
    g = free.slopes * c + free.rows
    steepest = network.gains[index].norm
    # The small excess keeps each quadratic convex whatever the rounding.
    raised = q * (steepest**2 * (1 + 1e-6)) + free.added.clamp(-60, 60).exp()
    with torch.no_grad():
        slope, shift, low, high = relu.sides
        bowl = raised - q * slope**2
        tilt = (c + 2 * q * w) * slope - 2 * q * slope * shift - (g + 2 * raised * v)
        steps = (tilt / (-2 * bowl)).clamp(low, high)
        changes = slope * steps + shift
        values = c * changes - q * (changes - w) ** 2 - g * steps + raised * (steps - v) ** 2
        second = values[1] < values[0]
        step, change = (torch.where(second, each[1], each[0]) for each in (steps, changes))
    least = (c * change - g * step).sum(1, keepdim=True)
    least = least - q * (change - w).square().sum(1, keepdim=True)
    least = least + raised * (step - v).square().sum(1, keepdim=True)
    if c.dtype == torch.float64:
        parts = (relu.centre, relu.low, relu.high, v, w)
        size = (1 + 2 * steepest) * torch.stack([lengths(each) for each in parts]).sum(0)[:, None]
        linear = (lengths(c) + lengths(g))[:, None]
        rounding = (
            8 * gamma(c.shape[1] + len(network.graph.nodes) + 64) * (linear + raised * size) * size
        )
        least = least - rounding - linear * network.slack[index][:, None]
        least = least + _drift(network, index, raised, centres)
    return relu.rotated(g), raised, least
