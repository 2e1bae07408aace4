"""Lower bounds that carry an l2 term: ``d + c·δ - q‖δ - v‖²`` at each node.

This extends the l2 offsets of SDP-CROWN (Chiu et al., arXiv 2506.06665), which pay for the term
at every layer with that layer's radius. Here it may travel on. Through a linear map A, with v at
the output the image of v at the input, c becomes Aᵀc and q becomes q‖A‖². Through kinks, any new
(g, q') will do, at the price of a minimum that splits into one-dimensional quadratics. So the
part of a change that a layer discards, or that a kink folds back, is not available again later.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.operators import Affine
from margrave.graph.rounding import UNIT, gamma, lengths
from margrave.proofs.crown.activations import ReLURelaxation
from margrave.proofs.crown.crown import Neighbourhood


@dataclass(frozen=True)
class _Knobs:
    """The parameters of one layer of kinks.

    g is ``slopes * c + rows``, and ``centre`` shifts the output's v. ``added`` is the logarithm of
    what joins q, and ``paid`` the logit of the share of it that is paid for at once.
    """

    slopes: Tensor
    rows: Tensor
    centre: Tensor
    added: Tensor
    paid: Tensor


class Quadratic:
    def start(self, area: Neighbourhood, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Begin at the linearisation around the clean input, with v its worst change."""
        kinks, pending, norms = area.kinks, {area.graph.last: rows[:, None]}, {}
        for index in range(area.graph.last, 0, -1):
            if index not in pending:
                continue
            c = pending.pop(index)
            norms[index] = c.norm(dim=2)
            if bend := kinks.get(index):
                parts = [bend.turned(bend.turned(c) * _own_slopes(bend)[:, None])]
            else:
                parts = area.pull(index, c)[0]
            for source, part in zip(area.graph.nodes[index].inputs, parts, strict=False):
                pending[source] = pending.get(source, 0) + part
        worst = area.ball.steepest(pending.get(0, torch.zeros_like(area.ball.low[:, None])))[:, 0]
        values, rates = [worst], [0.1 * _per_entry(area.reach[0][:, None], worst)]
        for index, bend in kinks.items():
            size = norms.get(index, rows.new_ones(len(rows), 1)).clamp(min=1e-12)
            reach = area.reach[area.graph.nodes[index].inputs[0]][:, None].clamp(min=1e-12)
            zeros, one = torch.zeros_like(bend.centre), torch.ones_like(size)
            added = (0.3 * size / reach / len(kinks)).log()
            values += [_own_slopes(bend), zeros, zeros, added, -6 * one]
            rates += [zeros + 0.05, 0.05 * _per_entry(size, zeros)]
            rates += [0.05 * _per_entry(reach, zeros), 0.2 * one, 0.4 * one]
        return torch.cat(values, 1), torch.cat(rates, 1)

    def project(self, parameters: Tensor) -> Tensor:
        return parameters

    def bound(self, area: Neighbourhood, rows: Tensor, parameters: Tensor) -> Tensor:
        graph, kinks = area.graph, area.kinks
        sizes = [n for bend in kinks.values() for n in (*[bend.centre.shape[1]] * 3, 1, 1)]
        first, *rest = parameters.split([graph.nodes[0].size, *sizes], 1)
        knobs = {index: _Knobs(*rest[5 * i : 5 * i + 5]) for i, index in enumerate(kinks)}
        centres = _centres(area, first, knobs)
        nothing = rows.new_zeros(len(rows), 1)
        terms, pending = [], {graph.last: (rows, nothing)}
        for index in range(graph.last, 0, -1):
            if index not in pending:
                continue
            (c, q), node = pending.pop(index), graph.nodes[index]
            source = node.inputs[0]
            if index in kinks:
                c, q, cost = _through_kinks(area, index, c, q, centres, knobs[index])
                share = knobs[index].paid.sigmoid()
                c, price = _paid(area, source, c, q * share, centres[source])
                parts, q = [c], q * (1 - share) + 4 * UNIT * q
                terms += [cost, price]
            else:
                if isinstance(node.op, Affine):
                    terms.append(_drift(area, index, q, centres))
                    q = q * (area.gains[index].norm ** 2 * (1 + 8 * UNIT))
                else:
                    c, price = _paid(area, index, c, q, centres[index])
                    terms, q = [*terms, price], nothing
                pulled, offset = area.pull(index, c[:, None])
                parts = [part[:, 0] for part in pulled]
                terms.append(offset.expand(len(rows), 1))
            for source, part in zip(node.inputs, parts, strict=False):
                earlier = pending.get(source)
                pending[source] = (
                    (earlier[0] + part, (earlier[1] + q) * (1 + 4 * UNIT)) if earlier else (part, q)
                )
        if 0 in pending:
            c, price = _paid(area, 0, *pending[0], centres[0])
            terms += [price, area.ball.lowest(c[:, None], iterations=5)]
        stacked = torch.cat(terms, 1)
        bound = stacked.sum(1) - gamma(len(terms) + 2) * stacked.detach().abs().sum(1)
        return bound.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def _per_entry(norms: Tensor, like: Tensor) -> Tensor:
    return (norms / like.shape[1] ** 0.5).expand(like.shape)


def _own_slopes(bend: ReLURelaxation) -> Tensor:
    return torch.where(bend.centre > 0, 1.0, bend.slope)


def _centres(area: Neighbourhood, first: Tensor, knobs: dict[int, _Knobs]) -> list[Tensor]:
    """Return v at every node. It is free, except after a linear map."""
    centres = [first]
    for index, node in enumerate(area.graph.nodes[1:], 1):
        given = [centres[source] for source in node.inputs]
        bend = area.bends.get(index)
        if isinstance(node.op, Affine):
            centres.append(node.op.map(given[0]))
        elif isinstance(bend, ReLURelaxation):
            moved = bend.turned(given[0]) * _own_slopes(bend) + knobs[index].centre
            centres.append(bend.turned(moved))
        elif bend:
            centres.append(first.new_zeros(len(first), node.size))
        else:
            centres.append(node.op(*given))
    return centres


def _span(area: Neighbourhood, index: int, centre: Tensor) -> Tensor:
    """Bound ‖δ - v‖."""
    return (area.reach[index] + lengths(centre))[:, None]


def _paid(
    area: Neighbourhood, index: int, c: Tensor, q: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Remove the l2 term, using -‖δ - v‖² ≥ 2v·δ - reach² - ‖v‖²."""
    reach = area.reach[index][:, None]
    price = q * (reach**2 + v.square().sum(1, keepdim=True))
    if c.dtype == torch.float64:
        price = price * (1 + gamma(c.shape[1] + 32)) + 4 * UNIT * lengths(c)[:, None] * reach
    return c + 2 * q * v, -price


def _drift(area: Neighbourhood, index: int, q: Tensor, centres: list[Tensor]) -> Tensor:
    """Charge the l2 term for the rounding of a node's clean value and of its v."""
    if q.dtype != torch.float64:
        return torch.zeros_like(q)
    source, gain = area.graph.nodes[index].inputs[0], area.gains[index]
    error = (area.slack[index] + gain.rate() * lengths(centres[source]))[:, None]
    spans = gain.norm * _span(area, source, centres[source]) + _span(area, index, centres[index])
    return -2 * q * error * (spans + error)


def _through_kinks(
    area: Neighbourhood, index: int, c: Tensor, q: Tensor, centres: list[Tensor], knobs: _Knobs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return g, q' and the least of ``c·Δ - q‖Δ - w‖² - g·δ + q'‖δ - v‖²``, where δ causes Δ."""
    bend, source = area.bends[index], area.graph.nodes[index].inputs[0]
    assert isinstance(bend, ReLURelaxation)
    v, w, c = bend.turned(centres[source]), bend.turned(centres[index]), bend.turned(c)
    g = knobs.slopes * c + knobs.rows
    steepest = area.gains[index].norm
    # The small excess keeps each quadratic convex whatever the rounding.
    raised = q * (steepest**2 * (1 + 1e-6)) + knobs.added.clamp(-60, 60).exp()
    with torch.no_grad():
        slope, shift, low, high = bend.sides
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
        parts = (bend.centre, bend.low, bend.high, v, w)
        size = (1 + 2 * steepest) * torch.stack([lengths(each) for each in parts]).sum(0)[:, None]
        linear = (lengths(c) + lengths(g))[:, None]
        rounding = (
            8 * gamma(c.shape[1] + len(area.graph.nodes) + 64) * (linear + raised * size) * size
        )
        least = least - rounding - linear * area.slack[index][:, None]
        least = least + _drift(area, index, raised, centres)
    return bend.turned(g), raised, least
