"""Penalties on the logits. Without an adversary they hide gradients and defend nothing."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from margrave.core.settings import checked
from margrave.objectives.step import TERMS, Step


@TERMS.register("logit_squeezing")
@checked
@dataclass(kw_only=True)
class LogitSqueezing:
    """``weight`` times ‖z(x)‖² (Kannan et al., 2018)."""

    wants_adversary: ClassVar[bool] = True
    weight: NonNegativeFloat = 0.05

    def __call__(self, step: Step) -> Tensor:
        return self.weight * step.logits.square().sum(1).mean()


@TERMS.register("logit_pairing")
@checked
@dataclass(kw_only=True)
class LogitPairing:
    """``weight`` times ‖z(x) - z(x')‖² (Kannan et al., 2018).

    x' is the adversarial point or, without an adversary, another example of the shuffled batch.
    """

    wants_adversary: ClassVar[bool] = True
    weight: NonNegativeFloat = 0.05

    def __call__(self, step: Step) -> Tensor:
        logits = step.logits
        others = logits.roll(1, 0) if step.adversary is None else step.adversarial_logits
        return self.weight * (logits - others).square().sum(1).mean()
