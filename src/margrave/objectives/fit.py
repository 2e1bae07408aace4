"""Cross-entropy, and the variants of it that push for margins."""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from margrave.core.settings import ShareBelowOne, checked
from margrave.core.tensors import precise
from margrave.objectives.step import TERMS, Step


@TERMS.register("fit")
@checked
@dataclass(kw_only=True)
class Fit:
    """Cross-entropy, and its variants that push for margins.

    It is ``-T (1 - p)^β log p``, with p the label's share of ``softmax((z - ξ e_label) / T)``.
    The defaults give plain cross-entropy. ξ is ``offset``: in a 1-Lipschitz network it aims at
    the radius ξ / √2. T is ``temperature``, and β is ``annealing``, which fades out examples
    that already have their margin. ``margin`` first raises each rival's logit by what a change
    of the training radius could add: in full ("fixed"), or only as far as the rival is
    already beaten ("emma"; Hu et al., NeurIPS 2023). It makes the loss pay for a free layer's
    norm. ``smoothing`` moves that share of the target evenly to the other classes.
    """

    weight: float = 1.0
    on: Literal["clean", "adversarial"] = "clean"
    offset: float = 0.0
    temperature: PositiveFloat = 1.0
    annealing: NonNegativeFloat = 0.0
    margin: Literal["none", "fixed", "emma"] | None = None
    smoothing: ShareBelowOne = 0.0

    @property
    def wants_adversary(self) -> bool:
        return self.smoothing > 0

    def __call__(self, step: Step) -> Tensor:
        logits = step.logits if self.on == "clean" else step.adversarial_logits
        logits = precise(logits)
        if self.margin in ("fixed", "emma"):
            logits = self._with_raised_rivals(logits, step)
        classes = logits.shape[1]
        targets = step.mixed_targets
        targets = F.one_hot(step.labels, classes) if targets is None else targets
        targets = targets.to(logits.dtype)
        log_shares = ((logits - self.offset * targets) / self.temperature).log_softmax(1)
        smooth = targets + self.smoothing * (1 - classes * targets) / (classes - 1)
        losses = -(smooth * log_shares).sum(1)
        if self.annealing:
            # 1 - p in logs: its power has no finite slope once p rounds to 1.
            rivals = log_shares.scatter(1, step.labels[:, None], -torch.inf).logsumexp(1)
            losses = losses * (self.annealing * rivals).exp()
        return self.weight * self.temperature * losses.mean()

    def _with_raised_rivals(self, logits: Tensor, step: Step) -> Tensor:
        reach = step.threat.radius * step.estimate.pairs(step.labels)
        if self.margin == "fixed":
            return logits + reach
        lead = logits.gather(1, step.labels[:, None]) - logits
        return (lead / reach.clamp(min=1e-8)).clamp(0.01, 1).detach() * reach - lead


@TERMS.register("logit_annealing")
@checked
@dataclass(kw_only=True)
class LogitAnnealing(Fit):
    """``Fit`` with the settings of Lai et al. (ICML 2025), who train BRONet with margin="emma"."""

    offset: float = 2.0
    temperature: PositiveFloat = 0.75
    annealing: NonNegativeFloat = 5.0
