"""Attacks that look for a wrong answer, and leave each example as soon as they have one."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Generator, Tensor

from margrave.attacks.base import Attack, Candidates, RegionAttack
from margrave.attacks.batch import ActiveBatch, copy_rows
from margrave.attacks.losses import margins, pick
from margrave.attacks.oracle import Oracle
from margrave.threats.additive import Region


class SearchState(ActiveBatch):
    """State of one batched attack: for each row, the point with the lowest margin so far.

    A row draws its noise from its own entry of ``seeds``, and choices that all rows share come
    from ``seed``, so its result does not depend on its batch. Rows with the same entry of
    ``owners`` attack one example, and stop together. ``starts`` replace an attack's own start.
    """

    def __init__(
        self,
        oracle: Oracle,
        region: Region,
        labels: Tensor,
        *,
        seed: int,
        seeds: Tensor,
        targets: Tensor | None = None,
        owners: Tensor | None = None,
        starts: Tensor | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(oracle, region, labels)
        self.generator, self.on_step = Generator().manual_seed(seed), on_step
        self.seeds, self.targets, self.starts = seeds, targets, starts
        self.owners = None
        if owners is not None:
            self.owners = owners.unique(return_inverse=True)[1].to(labels.device)
        self.margins = region.radii.new_full((len(labels),), torch.inf)
        # The label's lowest lead over the row's target, which ranks the targets of an example.
        self.target_margins = self.margins.clone()

    def noise(self) -> Tensor:
        """Return standard normal noise for the first batch, on the CPU."""
        noise, generator = torch.empty(self.points.shape), Generator()
        for row, seed in zip(noise, self.seeds.tolist(), strict=True):
            row.normal_(generator=generator.manual_seed(seed))
        return noise

    def start(self) -> Tensor:
        if self.starts is not None:
            return self.starts
        return self.region.corner(self.noise().to(self.region.radii))

    def observe(self, points: Tensor, logits: Tensor) -> Tensor | None:
        self.on_step()
        found = margins(logits, self.labels).to(self.margins.dtype)
        lowest = self.margins.index_select(0, self.rows)
        copy_rows(self.points, points, found < lowest, self.rows)
        self.margins.index_copy_(0, self.rows, lowest.fmin(found))
        if self.targets is not None:
            lead = pick(logits, self.labels) - pick(logits, self.targets[self.rows])
            lowest = self.target_margins.index_select(0, self.rows)
            self.target_margins.index_copy_(0, self.rows, lowest.fmin(lead.to(found)))
        if found.is_cpu and not (found < 0).any():
            return None
        # A break by a hair is kept, but the search goes on for one that holds in any batch.
        done = found < -self.oracle.tolerance(logits, points.dtype)
        if self.owners is None:
            return done
        owners = self.owners.index_select(0, self.rows)
        breaks = torch.zeros_like(self.owners).index_add_(0, owners, done.long())
        return breaks.index_select(0, owners) > 0

    def finish(self, points: Tensor) -> None:
        if not self.over:
            self.observe(points, self.oracle.logits(points))


class Search(RegionAttack):
    """An attack on a ``SearchState``. With ``targets``, it aims at that many rivals in turn."""

    targets: int = 0

    @property
    def length(self) -> int:
        """The most steps that one search takes."""
        return int(getattr(self, "steps", None) or getattr(self, "queries", 1))

    @abstractmethod
    def search(self, batch: SearchState) -> None: ...

    def run(
        self, oracle: Oracle, region: Region, labels: Tensor, generator: Generator
    ) -> Candidates:
        logits = oracle.logits(region.centres)
        rivals = nearest_rivals(logits, labels, max(self.targets, 1))
        points, steps = region.centres.clone(), torch.zeros_like(labels)
        lowest = margins(logits, labels).to(region.radii)
        for targets in rivals.T:
            rows = (lowest >= 0).nonzero()[:, 0]
            seed, *seeds = torch.randint(2**31, (len(rows) + 1,), generator=generator).tolist()
            if not seeds:
                break
            batch = SearchState(
                oracle,
                region[rows],
                labels[rows],
                seed=seed,
                seeds=torch.tensor(seeds),
                targets=targets[rows] if self.targets else None,
            )
            self.search(batch)
            lower = batch.margins < lowest[rows]
            points[rows[lower]], lowest[rows[lower]] = batch.points[lower], batch.margins[lower]
            steps[rows] += batch.steps
        return Candidates(points, steps)


def is_stepwise(attack: Attack) -> TypeGuard[Search]:
    """Tell whether an audit may steer the attack itself: not if a subclass changes the call."""
    return isinstance(attack, Search) and type(attack).__call__ is Search.__call__


def nearest_rivals(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return up to ``count`` wrong classes for each example, highest logit first."""
    others = logits.nan_to_num().scatter(1, labels[:, None], -torch.inf)
    return others.topk(min(count, logits.shape[1] - 1)).indices
