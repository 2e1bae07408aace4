"""Terms that train for interval certificates, with the regularisers of Fast IBP.

Throughout, m_j is the lower end of ``z[label] - z[j]`` over the threat's box, and
``L_IBP = log(1 + Σ_j exp(-m_j))``. BatchNorm uses the clean batch's statistics in every pass.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from margrave.core.settings import Share, checked
from margrave.core.tensors import precise
from margrave.estimates.interval_rules import Box
from margrave.estimates.intervals import Intervals, box_around
from margrave.objectives.step import TERMS, Step

# The regularisers and the logged shares are means over all units, so a few examples are enough.
SURVEYED_EXAMPLES = 16


@TERMS.register("ibp")
@checked
@dataclass(kw_only=True)
class IBP:
    """Interval bound propagation: L_IBP (Gowal et al., arXiv 1810.12715).

    ``weight`` multiplies that loss; add ``Fit(weight=1 - weight)`` for a clean share. ``l1``
    multiplies the sum of the weights' sizes. ``regularise`` multiplies the tightness and balance
    terms of Fast IBP (Shi et al., arXiv 2103.17268), which fade out as ``train.ramp`` ends.

    >>> from margrave.objectives import Objective
    >>> from margrave import Threat
    >>> inputs, labels = torch.rand(8, 4), torch.randint(3, (8,))
    >>> Objective([IBP()])(torch.nn.Linear(4, 3), inputs, labels, Threat("linf", 0.1)).backward()
    """

    weight: NonNegativeFloat = 1.0
    l1: NonNegativeFloat = 0.0
    regularise: NonNegativeFloat = 0.5

    def __call__(self, step: Step) -> Tensor:
        loss, intervals = self._robust_loss(step)
        loss = self.weight * loss
        units = [Box(*(each[:SURVEYED_EXAMPLES] for each in box)) for box in intervals.units]
        _log_shares(step, units)
        if units and (fading := self.regularise * (1 - step.progress.ramp)):
            start = intervals.start[:SURVEYED_EXAMPLES].mean()
            penalties = [_shortfall(start, box.radius.mean()) + _imbalance(box) for box in units]
            loss = loss + fading * torch.stack(penalties).mean()
        if self.l1:
            sizes = (each.abs().sum() for each in step.model.parameters() if each.ndim > 1)
            loss = loss + self.l1 * sum(sizes)
        return loss

    def _robust_loss(self, step: Step) -> tuple[Tensor, Intervals]:
        return _interval_loss(step, box_around(step.inputs, step.threat))


@TERMS.register("mtl_ibp")
@checked
@dataclass(kw_only=True)
class MTLIBP(IBP):
    """``(1 - α) L' + α L_IBP``, with L' the adversary's loss (De Palma et al., arXiv 2305.13991).

    The adversary gets ``attack_factor`` times the radius. A small ``alpha`` gives more accurate
    networks, which need linear bounds to be certified. The other keys are those of ``IBP``.
    """

    wants_adversary: ClassVar[bool] = True
    alpha: Share = 0.5
    attack_factor: PositiveFloat = 1.0

    def _robust_loss(self, step: Step) -> tuple[Tensor, Intervals]:
        bounded, intervals = super()._robust_loss(step)
        wider = step.threat.at(self.attack_factor * step.threat.radius)
        attacked = step if self.attack_factor == 1 else replace(step, threat=wider)
        logits = step.interval_network.logits(attacked.adversarial_inputs, step.statistics)
        return F.cross_entropy(precise(logits), step.labels).lerp(bounded, self.alpha), intervals


@TERMS.register("sabr")
@checked
@dataclass(kw_only=True)
class SABR(IBP):
    """L_IBP on a small box around the adversary's point (Müller et al., arXiv 2210.04871).

    The box has ``size`` times the full one's sides, and is moved to lie inside it. ``shrink``
    multiplies the upper ends of unstable ReLUs. The other keys are those of ``IBP``.
    """

    wants_adversary: ClassVar[bool] = True
    size: Share = 0.4
    shrink: Share = 1.0

    def _robust_loss(self, step: Step) -> tuple[Tensor, Intervals]:
        full = box_around(step.inputs, step.threat)
        room = (1 - self.size) * full.radius
        centre = step.adversarial_inputs.clamp(full.centre - room, full.centre + room)
        return _interval_loss(step, Box(centre, self.size * full.radius), self.shrink)


def _interval_loss(step: Step, box: Box, shrink: float = 1.0) -> tuple[Tensor, Intervals]:
    intervals = step.interval_network(box, step.labels, step.statistics, shrink)
    return F.cross_entropy(-precise(intervals.margins), step.labels), intervals


def _shortfall(part: Tensor, whole: Tensor) -> Tensor:
    """Return ``max(0, 1 - 2 part / whole)``, or 0 where the ratio has no meaning."""
    # Masking a quotient by zero afterwards would still put NaN into the gradients.
    usable = (part > 0) & (whole > 1e-12)
    return (1 - 2 * part / whole.where(usable, 1.0)).relu() * usable


def _imbalance(box: Box) -> Tensor:
    """Ask active and dead units for like shares of the centres' sum and of their variance."""
    centre = precise(box.centre).flatten()
    states = torch.stack([box.low > 0, box.high < 0]).flatten(1).to(centre)
    measures = torch.stack([centre.abs(), (centre - centre.mean()).square()])
    active, dead = states @ measures.T
    return _shortfall(active.minimum(dead), active.maximum(dead)).sum()


@torch.no_grad()
def _log_shares(step: Step, units: list[Box]) -> None:
    """Log the states of the ReLUs, and the share of the batch that gets the commonest answer."""
    answers = F.one_hot(step.logits.argmax(1), step.logits.shape[1])
    if len(answers) > 1:
        step.log("commonest_answer", answers.sum(0).max() / len(answers))
    if count := sum(box.centre.numel() for box in units):
        active = sum((box.low > 0).sum() for box in units) / count
        dead = sum((box.high <= 0).sum() for box in units) / count
        for name, share in (("active", active), ("dead", dead), ("unstable", 1 - active - dead)):
            step.log(f"units_{name}", share)
