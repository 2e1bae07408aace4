"""Attacks that are a schedule of losses and step sizes on the common ascent."""

from dataclasses import dataclass

from margrave.attacks.base import ATTACKS, check_count
from margrave.attacks.hunt import Hunt, Search
from margrave.attacks.losses import cross_entropy, dlr, guided, margin, probability_margin
from margrave.attacks.pursuit import ascend
from margrave.core.errors import InputError


@ATTACKS.register("gama")
@dataclass(kw_only=True)
class GAMA(Search):
    """The guided margin attack (Sriramanan et al., 2020).

    It climbs the margin between probabilities plus λ ‖p(x') - p(x)‖², where λ falls from
    ``weight`` to 0 over the first quarter of the steps.
    """

    steps: int = 100
    weight: float = 50.0

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)
        if not self.weight >= 0:
            raise InputError(f"weight must be 0 or more, not {self.weight}.")

    def search(self, hunt: Hunt) -> None:
        clean = hunt.oracle.logits(hunt.region.centres)
        schedule = (
            (
                guided(probability_margin, clean, self.weight * max(0.0, 1 - 4 * done)),
                2.0 if done < 0.6 else 0.2 if done < 0.85 else 0.02,
            )
            for done in (step / self.steps for step in range(self.steps))
        )
        ascend(hunt, hunt.start(), schedule)


@ATTACKS.register("alternating")
@dataclass(kw_only=True)
class Alternating(Search):
    """PGD on cross-entropy, then the margin, then DLR (Antoniou et al., 2022), from the input."""

    steps: int = 100

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)

    def search(self, hunt: Hunt) -> None:
        losses = (cross_entropy, margin, dlr)
        size = max(0.25, 1 / self.steps)
        schedule = [(losses[3 * step // self.steps], size) for step in range(self.steps)]
        ascend(hunt, hunt.region.centres, schedule)


@dataclass(kw_only=True)
class Plain(Search):
    """PGD on cross-entropy as papers usually run it: the yardstick of the masking checks."""

    steps: int = 20

    def search(self, hunt: Hunt) -> None:
        size = min(1.0, 2.5 / self.steps)
        ascend(hunt, hunt.region.centres, [(cross_entropy, size)] * self.steps)
