"""Attacks that are a schedule of losses and step sizes on the common ascent."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat, PositiveInt

from margrave.attacks.base import ATTACKS
from margrave.attacks.batch import ActiveBatch, ascend
from margrave.attacks.losses import cross_entropy, dlr, guided, lead_of, margin, probability_margin
from margrave.attacks.search import Search, SearchState
from margrave.core.settings import checked


@ATTACKS.register("gama")
@checked
@dataclass(kw_only=True)
class GAMA(Search):
    """The guided margin attack (Sriramanan et al., 2020).

    It climbs the margin between probabilities plus λ ‖p(x') - p(x)‖², where λ falls from
    ``weight`` to 0 over the first quarter of the steps.
    """

    steps: PositiveInt = 100
    weight: NonNegativeFloat = 50.0

    def search(self, batch: SearchState) -> None:
        clean = batch.oracle.logits(batch.region.centres)
        schedule = (
            (
                guided(probability_margin, clean, self.weight * max(0.0, 1 - 4 * done)),
                2.0 if done < 0.6 else 0.2 if done < 0.85 else 0.02,
            )
            for done in (step / self.steps for step in range(self.steps))
        )
        ascend(batch, batch.start(), schedule)


@ATTACKS.register("alternating")
@checked
@dataclass(kw_only=True)
class Alternating(Search):
    """PGD on cross-entropy, then the margin, then DLR (Antoniou et al., 2022), from the input."""

    steps: PositiveInt = 100

    def search(self, batch: SearchState) -> None:
        losses = (cross_entropy, margin, dlr)
        size = max(0.25, 1 / self.steps)
        schedule = [(losses[3 * step // self.steps], size) for step in range(self.steps)]
        ascend(batch, batch.region.centres, schedule)


@dataclass(kw_only=True)
class Shrinking(Search):
    """Targeted ascent in a ball that shrinks from four times the radius to the radius.

    A model that thresholds its input is flat near the data, but a wide ball reaches its slopes.
    """

    steps: PositiveInt = 100
    targets: int = 3

    def search(self, batch: SearchState) -> None:
        assert batch.targets is not None
        loss, points = lead_of(batch.targets), batch.region.centres
        factors = (4.0, 3.5, 3.0, 2.5, 2.0, 1.6, 1.3, 1.1, 1.0, 1.0)
        for phase, factor in enumerate(factors):
            wide = ActiveBatch(batch.oracle, batch.region.widened(factor), batch.labels)
            current = batch if factor == 1 else wide
            size = (1 - phase / len(factors)) ** 2 + 0.01
            schedule = [(loss, size)] * max(self.steps // len(factors), 1)
            points = current.region.project(points, nearest=True)
            points = ascend(current, points, schedule, nearest=True).points[batch.rows]
            if batch.over:
                return


@dataclass(kw_only=True)
class Plain(Search):
    """PGD on cross-entropy as papers usually run it: the yardstick of the masking checks."""

    steps: int = 20

    def search(self, batch: SearchState) -> None:
        size = min(1.0, 2.5 / self.steps)
        ascend(batch, batch.region.centres, [(cross_entropy, size)] * self.steps)
