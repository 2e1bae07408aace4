"""The range of every neuron: the tightest of intervals, a Lipschitz ball and a backward pass."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from margrave.graph.convolutions import Convolution
from margrave.graph.maps import Dense, Fourier, LinearMap
from margrave.graph.operators import Add, Affine, Concat, MaxMin, Nonlinear
from margrave.graph.rounding import TINY, UNIT, gamma, lengths
from margrave.proofs.ball import Ball
from margrave.proofs.crown.activations import Relaxation
from margrave.proofs.crown.crown import Neighbourhood
from margrave.proofs.crown.receptive_fields import ReceptiveField, ReceptiveFields, row_cost
from margrave.proofs.lipschitz.analysis import Analysis
from margrave.proofs.lipschitz.evaluation import evaluation_errors, local_error

Interval = tuple[Tensor, Tensor]
# Rows are taken in chunks of this many entries, which caps memory and suits the cache.
ENTRIES_AT_ONCE = 2**18


class IntermediateBounds:
    """Builds neighbourhoods on one graph."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.graph = analysis, analysis.graph
        self._cutter = ReceptiveFields(self.graph)
        self._cones: dict[int, list[ReceptiveField]] = {}

    @cached_property
    def _spreads(self) -> dict[int, tuple[LinearMap, Tensor]]:
        """Each affine node's map of absolute values, and the norms of its rows."""
        spreads = {}
        for index, node in enumerate(self.graph.nodes):
            layer = node.op.map if isinstance(node.op, Affine) else None
            absolute, squared = (layer and layer.entrywise(f) for f in (torch.abs, torch.square))
            if absolute and squared:
                sums = squared(torch.ones(1, squared.sizes[0], dtype=torch.float64))
                spreads[index] = absolute, sums.sqrt() * (1 + gamma(squared.terms + 8)) + TINY
        return spreads

    def survey(self, points: Tensor, ball: Ball, operations: float) -> tuple[Neighbourhood, Tensor]:
        """Return the neighbourhood of ``points``, and their clean outputs.

        Backward passes may spend ``operations`` on each example.
        """
        graph, gains = self.graph, self.analysis.gains
        centres = list(graph.values(points))
        sizes = [lengths(centre) for centre in centres]
        errors = evaluation_errors(graph, gains, self.analysis.shortcuts, sizes)
        area = Neighbourhood(graph, gains, ball, [ball.reach], [errors[0]], {}, {})
        intervals = {0: (ball.low, ball.high)}
        bends_left = sum(isinstance(node.op, Nonlinear) for node in graph.nodes)
        budget = torch.full((len(points),), float(operations))
        for index, node in enumerate(graph.nodes[1:], 1):
            given, gain = [intervals[each] for each in node.inputs], gains[index]
            reaches = torch.stack([area.reach[each] for each in node.inputs])
            entering = reaches.norm(dim=0) if isinstance(node.op, Concat) else reaches.sum(0)
            clean = torch.stack([sizes[each] for each in node.inputs]).sum(0)
            extent = torch.stack([lengths(low.abs().maximum(high.abs())) for low, high in given])
            slack = self._slack(index, clean + extent.sum(0) + entering, sizes[index])
            reach = torch.fmin(
                gain.norm * entering + slack,
                self.analysis.bounds()[index] * ball.reach + errors[index],
            ) * (1 + (16 + len(reaches)) * UNIT)
            if isinstance(node.op, Nonlinear):
                bend = Relaxation.of(node.op, centres[node.inputs[0]], *given[0])
                limit = (entering + slack)[:, None]
                widened = _widened((bend.low, bend.high), slack, limit)
                bend = replace(bend, low=widened[0], high=widened[1])
                if self._gains_from_passes(index):
                    bend, spent = self._tightened(
                        area, index, bend, slack, budget / min(3, bends_left)
                    )
                    budget = budget - spent
                area.bends[index], bends_left = bend, bends_left - 1
                interval = bend.image(*given[0])
            else:
                interval = self._linear_image(index, given, entering)
            everything = torch.full_like(centres[index], torch.inf)
            low, high = _widened(interval or (-everything, everything), slack, reach[:, None])
            if interval is None and index in area.bends:
                area.ranges[index] = low, high
            intervals[index] = low, high
            area.reach.append(reach.minimum(lengths(low.abs().maximum(high.abs()))))
            area.slack.append(slack)
        return area, centres[-1]

    def _slack(self, index: int, entering: Tensor, leaving: Tensor) -> Tensor:
        """Bound all rounding at a node whose inputs, clean or changed, have norm ≤ ``entering``.

        The first part covers the clean value and the operator's use on rows, midpoints and ends.
        The second covers the lines and their offsets: a few operations on each entry, on numbers
        no larger than the inputs and outputs, and the sums over entries and over nodes.
        """
        node, gain = self.graph.nodes[index], self.analysis.gains[index]
        terms = len(self.graph.nodes) + 64 + (node.size if isinstance(node.op, Nonlinear) else 0)
        lines = gamma(terms) * 8 * (1 + gain.norm) ** 2 * (entering + leaving)
        return 4 * local_error(node, gain, entering) + lines

    def _linear_image(self, index: int, given: list[Interval], reach: Tensor) -> Interval | None:
        op = self.graph.nodes[index].op
        if isinstance(op, Add | Concat):
            return op(*(low for low, _ in given)), op(*(high for _, high in given))
        if not isinstance(op, Affine) or index not in self._spreads:
            return None
        (low, high), (absolute, row_norms) = given[0], self._spreads[index]
        middle, half = op.map((low + high) / 2), absolute((high - low) / 2)
        limit = row_norms * reach[:, None] * (1 + 8 * UNIT)
        return torch.fmax(middle - half, -limit), torch.fmin(middle + half, limit)

    def _gains_from_passes(self, index: int) -> bool:
        """After a single matrix, intervals and row norms are as good as a backward pass."""
        earlier = [node.op for node in self.graph.nodes[1:index]]
        mixing = [
            op
            for op in earlier
            if not isinstance(op, Affine) or isinstance(op.map, Dense | Convolution | Fourier)
        ]
        narrow = self.graph.nodes[index].size <= 512
        return len(mixing) > 1 or narrow or isinstance(self.graph.nodes[index].op, MaxMin)

    def _tightened(
        self, area: Neighbourhood, index: int, bend: Relaxation, slack: Tensor, budget: Tensor
    ) -> tuple[Relaxation, Tensor]:
        """Bound the side that faces the kink first: if that settles a neuron, skip the other."""
        source, spent = self.graph.nodes[index].inputs[0], torch.zeros_like(budget)
        if not budget.any() or not bend.looseness().any():
            return bend, spent
        if index not in self._cones:
            paired = isinstance(bend.op, MaxMin)
            self._cones[index] = [] if paired else self._cutter.cones(source)
        cones = self._cones[index]
        costs = [row_cost(cone.graph, cone.graph.last) for cone in cones]
        cost = sum(costs) / len(costs) if cones else row_cost(self.graph, source)
        for side in (1.0, -1.0):
            scores = bend.looseness()
            ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(1)
            chosen = (scores > 0) & (ranks + 1 <= budget[:, None] / (2 * cost))
            signs = torch.where(bend.centre > 0, side, -side).double() * chosen
            found = torch.empty_like(signs) if cones else _passes(area, source, signs, bend)
            for cone in cones:
                part = signs[:, cone.neurons]
                found[:, cone.neurons] = _passes(cone.of(area), cone.graph.last, part, bend)
            found = found - slack[:, None]
            low = torch.where(signs > 0, bend.low.maximum(found), bend.low)
            high = torch.where(signs < 0, bend.high.minimum(-found), bend.high)
            bend, spent = replace(bend, low=low, high=high), spent + cost * chosen.sum(1)
        return bend, spent


def _passes(area: Neighbourhood, source: int, signs: Tensor, bend: Relaxation) -> Tensor:
    """Bound each neuron's change times its sign from below, where that sign is not 0."""
    found = torch.full_like(signs, -torch.inf)
    widest = max(node.size for node in area.graph.nodes[: source + 1])
    at_once = max(32, ENTRIES_AT_ONCE // widest)
    counts, order = (signs != 0).sum(1), (signs == 0).argsort(dim=1, stable=True)
    waiting = counts.argsort(descending=True, stable=True)[: int((counts > 0).sum())]
    while len(waiting):
        most = int(counts[waiting[0]])
        group, waiting = waiting.tensor_split([max(1, at_once // most)])
        part = area.take(group)
        for neurons in order[group, :most].split(at_once, 1):
            rows = signs.new_zeros(*neurons.shape, signs.shape[1])
            rows.scatter_(2, neurons[:, :, None], signs[group].gather(1, neurons)[:, :, None])
            found[group[:, None], neurons] = part.lowest(source, bend.turned(rows))
    return found


def _widened(interval: Interval, slack: Tensor, limit: Tensor) -> Interval:
    low, high = interval
    return torch.fmax(low - slack[:, None], -limit), torch.fmin(high + slack[:, None], limit)
