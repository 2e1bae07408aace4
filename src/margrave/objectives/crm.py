"""Certified radius maximisation (Fazlyab et al., 2023, arXiv 2310.00116)."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from margrave.core.errors import InputError
from margrave.core.settings import Share, checked
from margrave.core.tensors import precise
from margrave.estimates.estimator import Granularity, Method
from margrave.objectives.step import TERMS, Step

Form = Literal["soft", "hard", "linear"]

# The defaults, for a threat of radius 1. Other radii rescale them, so that units do not matter.
WEIGHT, SHARPNESS, REACH = 10.0, 5.0, 1.4


@TERMS.register("crm")
@checked
@dataclass(kw_only=True)
class CRM:
    """Reward the estimated radius R = min_j ρ_j, with ρ_j = (z_y - z_j) / L_yj.

    The term is ``weight`` (λ) times the batch mean of g, over the examples that are correct and
    have R below ``reach`` (r₀). With ``sharpness`` t, g is ln Σ_j exp(-t ρ_j) / t in the ``form``
    "soft", exp(-t R) / t in "hard" and -R in "linear". Left out, the three numbers follow from
    the threat's radius. The term is off for the first ``warmup`` of the run.

    L comes from ``bound`` at ``granularity``; a number as ``bound`` stands for every L_yj. The
    gradient of each layer's norm is shared among its ``directions`` leading singular directions,
    which trains much faster; 1 gives the paper's gradient.
    """

    weight: NonNegativeFloat | None = None
    sharpness: PositiveFloat | None = None
    reach: PositiveFloat | None = None
    form: Form = "soft"
    bound: Method | PositiveFloat = "liplt"
    granularity: Granularity = "pairwise"
    directions: PositiveInt = 16
    warmup: Share = 0.0

    def __call__(self, step: Step) -> Tensor:
        logits = precise(step.logits)
        # A model without an estimate can still train with a constant; otherwise it fails below.
        with suppress(InputError):
            _log_estimates(step)
        radius = step.threat.radius
        scale_is_known = radius > 0 or None not in (self.weight, self.sharpness, self.reach)
        if step.progress.fraction < self.warmup or self.weight == 0 or not scale_is_known:
            step.log("crm_active", 0.0)
            return logits.new_zeros(())
        weight = self.weight or WEIGHT / radius
        t = self.sharpness or SHARPNESS / radius

        radii = self._radii(step, logits)
        least = radii.amin(1)
        active = (logits.argmax(1) == step.labels) & (least < (self.reach or REACH * radius))
        step.log("crm_active", active.float().mean())
        if self.form == "soft":
            costs = (-t * radii).logsumexp(1) / t
        else:
            # Masked first: a wrong answer's exponential could overflow and spoil the gradient.
            least = least.where(active, 0.0)
            costs = (-t * least).exp() / t if self.form == "hard" else -least
        return weight * costs.where(active, 0.0).mean()

    def _radii(self, step: Step, logits: Tensor) -> Tensor:
        """Return ρ for every class, infinite at the label."""
        labels = step.labels[:, None]
        margins = logits.gather(1, labels) - logits
        if isinstance(self.bound, str):
            slopes = step.estimate.pairs(
                step.labels,
                bound=self.bound,
                granularity=self.granularity,
                directions=self.directions,
            )
            radii = margins / slopes.scatter(1, labels, 1.0).clamp(min=1e-12)
        else:
            radii = margins / self.bound
        return radii.scatter(1, labels, torch.inf)


def _log_estimates(step: Step) -> None:
    """Log the mean L_yj under both bounds, on the last step of each epoch."""
    progress = step.progress
    if (progress.step + 1) % max(progress.steps // progress.epochs, 1):
        return
    classes = step.logits.shape[1]
    for bound in get_args(Method):
        slopes = step.estimate.pairs(torch.arange(classes, device=step.labels.device), bound=bound)
        step.log(f"estimated_{bound}", slopes.sum() / (classes * (classes - 1)))
