"""Splitting neurons at zero: β-CROWN (arXiv 2103.06624) with filtered scores (2104.06718)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.graph.rounding import TINY
from margrave.proofs.branching.exact import Clauses, known, lowest_under_splits, mixed
from margrave.proofs.branching.rough import Objective, Pass, RoughNetwork, ascend, weighted
from margrave.proofs.branching.search import Round, joined, taken
from margrave.proofs.crown.relaxed import RelaxedNetwork

# Steps of ascent for the whole domain, for a child, and for a child that has nothing left to split.
ROOT_STEPS, STEPS, LAST_STEPS = 30, 10, 80
# A multiplier's rate is relative to the coefficient on its neuron.
ROOT_RATE, RATE, BETA_RATE = 0.3, 0.1, 0.2
# Such a child may be empty, which only large multipliers show, so it tries these multiples.
LAST_FACTORS = (3, 30, 1)
LEADERS = 3
ENTRIES_AT_ONCE, MOST_AT_ONCE = 2**20, 128


class Splits(NamedTuple):
    """Domains, each for one clause. ``parameters`` are slopes, multipliers and atoms' weights."""

    bounds: Tensor
    depths: Tensor
    clauses: Tensor
    signs: Tensor
    parameters: Tensor


class NeuronSplitter:
    """All domains share the ranges of ``network``, which holds one example."""

    def __init__(
        self, network: RelaxedNetwork, outputs: Tensor, clauses: Clauses, device: torch.device
    ) -> None:
        self.network, self.clauses = network, clauses
        self.rough = RoughNetwork(network, network.graph.last, device)
        every = torch.arange(len(clauses.rows))
        self.needed = clauses.needed(every, outputs.expand(len(every), -1))
        self.goals = clauses.rows.float().to(device), self.needed.float().to(device)
        self.sizes = [self.rough.count, self.rough.count, clauses.rows.shape[1]]
        self.ceiling = self._parameters(1.0, torch.inf, 1.0)[0]
        entries = sum(node.size for node in network.graph.nodes) + clauses.rows[0].numel()
        self.batch_size = min(MOST_AT_ONCE, 1 + ENTRIES_AT_ONCE // entries)

    def start(self, wanted: Tensor) -> tuple[Tensor, Splits]:
        """Bound these clauses on the whole domain. Return the bounds, and the open domains."""
        first = self._parameters(self.rough.default_alphas[None], 0.0, 0.5)
        parts, proved = [], []
        for clauses in wanted.to(first.device).split(2 * self.batch_size):
            signs = first.new_zeros(len(clauses), self.rough.count, dtype=torch.int8)
            bounds = first.new_full((len(clauses),), -torch.inf)
            roots = Splits(
                bounds, torch.zeros_like(clauses), clauses, signs, first.repeat(len(clauses), 1)
            )
            parts.append(self._raised(roots, self._parameters(ROOT_RATE, 0.0, RATE), ROOT_STEPS))
            proved.append(self.proved_bounds(parts[-1]))
        lower = torch.cat(proved)
        return lower, taken(joined(parts), (~(lower > TINY)).to(first.device))

    def open_clauses(self, domains: Splits) -> Tensor:
        return F.one_hot(domains.clauses.cpu(), len(self.needed)).bool()

    def split(self, parents: Splits) -> Round[Splits]:
        last = self._pass(parents)
        domain = self.rough.network.domain
        corners = self.network.domain.anchor + domain.steepest(last.on_input[None])[0].cpu()
        # A domain with nothing left to split is open, not refuted.
        can_split = (parents.signs == 0).any(1)
        stuck = taken(parents, ~can_split)
        if len(stuck.bounds) == len(parents.bounds):
            return Round(taken(parents, can_split), stuck, corners)
        found = [
            last.coefficients.get(index, parents.bounds.new_zeros(len(can_split), len(listed)))
            for index, listed in self.rough.unstable.items()
        ]
        parents, coefficients = taken(parents, can_split), torch.cat(found, 1)[can_split]
        children = self._children(parents, coefficients, self._choose(parents, coefficients))
        sizes = coefficients.abs().repeat(2, 1)
        beta_rates = BETA_RATE * (sizes + sizes.mean(1, keepdim=True))
        children = self._raised(children, self._parameters(RATE, beta_rates, RATE), STEPS)
        for factor in LAST_FACTORS:
            leaves = ((children.signs != 0).all(1) & ~(children.bounds > 0)).nonzero()[:, 0]
            if len(leaves):
                faster = self._parameters(0.0, factor * beta_rates[leaves], RATE)
                again = self._raised(taken(children, leaves), faster, LAST_STEPS)
                children.bounds[leaves], children.parameters[leaves] = (
                    again.bounds,
                    again.parameters,
                )
        closed = children.bounds > 0
        if closed.any():
            confirmed = self.proved_bounds(taken(children, closed)) > TINY
            closed = closed.masked_scatter(closed, confirmed.to(closed.device))
        return Round(taken(children, ~closed), stuck, corners)

    def proved_bounds(self, domains: Splits) -> Tensor:
        """Bound each domain's clause in float64, with the parameters that the search found."""
        clauses, spread = domains.clauses.cpu(), self.rough.spread
        alphas, betas, weights = domains.parameters.cpu().double().split(self.sizes, 1)
        copies = self.network.take(torch.zeros_like(clauses))
        atoms = self.clauses.rows[clauses], self.needed[clauses]
        rows, needed = mixed(*atoms, weights, copies.reach[-1])
        parts = spread(domains.signs), spread(alphas), spread(betas)
        return known(lowest_under_splits(copies, rows, *parts) - needed)

    def _parameters(self, *parts: Tensor | float) -> Tensor:
        """Join slopes, multipliers and weights, each given as rows or as one number."""
        count = max((len(each) for each in parts if isinstance(each, Tensor)), default=1)
        zeros = self.rough.chord.new_zeros(count, sum(self.sizes)).split(self.sizes, 1)
        return torch.cat([zero + part for zero, part in zip(zeros, parts, strict=True)], 1)

    def _pass(self, domains: Splits) -> Pass:
        alphas, betas, weights = domains.parameters.split(self.sizes, 1)
        rows, needed = weighted(weights, *(each[domains.clauses] for each in self.goals))
        found = self.rough.backward(rows, alphas, domains.signs.float(), betas)
        return found._replace(values=found.values - needed)

    def _raised(self, domains: Splits, rates: Tensor, steps: int) -> Splits:
        def objective_of(active: Tensor) -> Objective:
            own = taken(domains, active)
            return lambda parameters: self._pass(own._replace(parameters=parameters)).values

        bounds, best = ascend(objective_of, domains.parameters, rates, self.ceiling, steps)
        return domains._replace(bounds=bounds, parameters=best)

    def _choose(self, parents: Splits, coefficients: Tensor) -> Tensor:
        """Try the leaders of two scores with one pass each, and keep the best."""
        rough = self.rough
        intercept, on_bias = coefficients.clamp(max=0) * rough.height, coefficients * rough.bias
        babsr = (
            intercept + torch.maximum(on_bias * (rough.chord - 1), on_bias * rough.chord)
        ).abs()
        # Neurons whose chord is not in use come last, by what their lower line may cost.
        scores = torch.stack([1e-3 * coefficients.abs() * rough.height - intercept, babsr])
        scores = scores.nan_to_num(0.0).masked_fill(parents.signs != 0, -1)
        top, leaders = scores.topk(min(LEADERS, rough.count), 2)
        leaders = leaders.where(top >= 0, leaders[:, :, :1]).transpose(1, 2).flatten(0, 1)
        trials = [self._pass(self._children(parents, coefficients, each)) for each in leaders]
        merits = torch.stack([each.values.view(2, -1).amax(0) for each in trials])
        return leaders.gather(0, known(merits).argmax(0, keepdim=True))[0]

    def _children(self, parents: Splits, coefficients: Tensor, neurons: Tensor) -> Splits:
        """Where a lower line was in use, the new multiplier starts where it gives that line."""
        children, places = joined([parents, parents]), neurons.repeat(2)[:, None]
        rising = torch.arange(len(places), device=places.device)[:, None] < len(neurons)
        children.signs.scatter_(1, places, rising.to(torch.int8) * 2 - 1)
        alpha = children.parameters.gather(1, places)
        on_line = coefficients.gather(1, neurons[:, None]).clamp(min=0).repeat(2, 1)
        beta = on_line * torch.where(rising, 1 - alpha, alpha)
        children.parameters.scatter_(1, places + self.rough.count, beta)
        return children._replace(depths=children.depths + 1)
