"""Terms that train for interval certificates, with the regularisers of Fast IBP.

Throughout, m_j is the lower end of ``z[label] - z[j]`` over the threat's box, and
``L_IBP = log(1 + Σ_j exp(-m_j))``. All passes share BatchNorm's statistics, which by default are
the clean batch's.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from margrave.core.settings import Share, checked
from margrave.core.tensors import precise
from margrave.estimates.interval_rules import Box, Statistics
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
        loss, intervals, logits = self._robust_loss(step)
        loss = self.weight * loss
        units = [Box(*(each[:SURVEYED_EXAMPLES] for each in box)) for box in intervals.units]
        _log_shares(step, logits, units)
        if units and (fading := self.regularise * (1 - step.progress.ramp)):
            start = intervals.start[:SURVEYED_EXAMPLES].mean()
            penalties = [_shortfall(start, box.radius.mean()) + _imbalance(box) for box in units]
            loss = loss + fading * torch.stack(penalties).mean()
        if self.l1:
            sizes = (each.abs().sum() for each in step.model.parameters() if each.ndim > 1)
            loss = loss + self.l1 * sum(sizes)
        return loss

    def _robust_loss(self, step: Step) -> tuple[Tensor, Intervals, Tensor]:
        """Also return the logits of the pass that gave BatchNorm its statistics."""
        box = box_around(step.inputs, step.threat)
        return *_interval_loss(step, box, step.statistics), step.logits


@TERMS.register("mtl_ibp")
@checked
@dataclass(kw_only=True)
class MTLIBP(IBP):
    """``(1 - α) L' + α L_IBP``, with L' the adversary's loss (De Palma et al., arXiv 2305.13991).

    The adversary gets ``attack_factor`` times the radius. A small ``alpha`` gives more accurate
    networks, which need linear bounds to be certified. Two keys make a step cheaper: L_IBP is
    averaged over ``bounded_share`` of each batch, and with ``statistics="attacked"`` BatchNorm
    measures the adversary's batch, so that no clean pass runs. The other keys are those of ``IBP``.
    """

    wants_adversary: ClassVar[bool] = True
    alpha: Share = 0.5
    attack_factor: PositiveFloat = 1.0
    bounded_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    statistics: Literal["clean", "attacked"] = "clean"

    def _robust_loss(self, step: Step) -> tuple[Tensor, Intervals, Tensor]:
        wider = step.threat.at(self.attack_factor * step.threat.radius)
        attacked = step if self.attack_factor == 1 else replace(step, threat=wider)
        network = step.interval_network
        if self.statistics == "clean":
            measured, statistics = step.logits, step.statistics
            logits = network.logits(attacked.adversarial_inputs, statistics)
        else:
            measured, statistics = network.measured_pass(attacked.adversarial_inputs)
            logits = measured
        # Batches are shuffled, so their first examples are a fair sample. Generated ones come last.
        sample = step.inputs[: math.ceil(self.bounded_share * len(step.inputs))]
        bounded, intervals = _interval_loss(step, box_around(sample, step.threat), statistics)
        loss = F.cross_entropy(precise(logits), step.labels).lerp(bounded, self.alpha)
        return loss, intervals, measured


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

    def _robust_loss(self, step: Step) -> tuple[Tensor, Intervals, Tensor]:
        full = box_around(step.inputs, step.threat)
        room = (1 - self.size) * full.radius
        centre = step.adversarial_inputs.clamp(full.centre - room, full.centre + room)
        box = Box(centre, self.size * full.radius)
        return *_interval_loss(step, box, step.statistics, self.shrink), step.logits


def _interval_loss(
    step: Step, box: Box, statistics: Statistics, shrink: float = 1.0
) -> tuple[Tensor, Intervals]:
    """``box`` holds the batch's first examples, or all of them."""
    labels = step.labels[: len(box.centre)]
    intervals = step.interval_network(box, labels, statistics, shrink)
    return F.cross_entropy(-precise(intervals.margins), labels), intervals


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
def _log_shares(step: Step, logits: Tensor, units: list[Box]) -> None:
    """Log the states of the ReLUs, and the share of the batch that gets the commonest answer."""
    answers = F.one_hot(logits.argmax(1), logits.shape[1])
    if len(answers) > 1:
        step.log("commonest_answer", answers.sum(0).max() / len(answers))
    if count := sum(box.centre.numel() for box in units):
        active = sum((box.low > 0).sum() for box in units) / count
        dead = sum((box.high <= 0).sum() for box in units) / count
        for name, share in (("active", active), ("dead", dead), ("unstable", 1 - active - dead)):
            step.log(f"units_{name}", share)
