"""The consistency loss, which makes a model answer alike on noisy copies of an input."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from margrave.core.settings import checked
from margrave.core.tensors import precise
from margrave.objectives.step import TERMS, Step


@TERMS.register("consistency")
@checked
@dataclass(kw_only=True)
class Consistency:
    """``weight · mean_i KL(q̄ ‖ q_i) + entropy · H(q̄)`` (Jeong and Shin, arXiv 2006.04062).

    The q_i are the softmaxes on ``copies`` noisy copies of an input, and q̄ is their mean. It needs
    an objective with ``sigma``, and a term that fits the labels, which then sees every copy.
    """

    weight: NonNegativeFloat = 5.0
    entropy: NonNegativeFloat = 0.5
    copies: Annotated[int, Field(ge=2)] = 2
    on: Literal["clean", "adversarial"] = "clean"
    wants_noise: ClassVar[bool] = True

    def __call__(self, step: Step) -> Tensor:
        assert step.noise is not None
        logits = step.logits if self.on == "clean" else step.adversarial_logits
        each = precise(logits).log_softmax(1).unflatten(0, step.noise.values.shape[:2])
        mean = each.logsumexp(0) - math.log(len(each))
        divergence = (mean.exp() * (mean - each)).sum(2).mean()
        return self.weight * divergence - self.entropy * (mean.exp() * mean).sum(1).mean()
