"""Terms that tie the answer at an adversarial point to the answer at the clean one.

Throughout, p and q are the class probabilities at the clean and the adversarial point. Gradients
flow through both. Each term goes beside a ``Fit``.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from margrave.attacks.losses import pick
from margrave.core.settings import Share, checked
from margrave.objectives.step import TERMS, Step


def divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return KL(softmax(logits) ‖ softmax(other_logits)) for each example."""
    logs, other_logs = logits.log_softmax(1), other_logits.log_softmax(1)
    return F.kl_div(other_logs, logs, reduction="none", log_target=True).sum(1)


@TERMS.register("trades")
@checked
@dataclass(kw_only=True)
class TRADES:
    """Keep the answers at x and x' alike: β KL(p ‖ q) (Zhang et al., 2019).

    Use it with ``Fit()`` and ``PGD(loss="kl")``.
    """

    wants_adversary: ClassVar[bool] = True
    beta: NonNegativeFloat = 6.0

    def __call__(self, step: Step) -> Tensor:
        return self.beta * divergence(step.logits, step.adversarial_logits).mean()


@TERMS.register("mart")
@checked
@dataclass(kw_only=True)
class MART:
    """Misclassification-aware adversarial training (Wang et al., 2020).

    The term is -ln(1 - max_{c≠y} q_c) + β (1 - p_y) KL(p ‖ q).
    Use it with ``Fit(on="adversarial")``, which supplies the paper's -ln q_y.
    """

    wants_adversary: ClassVar[bool] = True
    beta: NonNegativeFloat = 6.0

    def __call__(self, step: Step) -> Tensor:
        attacked, clean = step.adversarial_logits, step.logits
        rivals = attacked.scatter(1, step.labels[:, None], -torch.inf).argmax(1, keepdim=True)
        boost = attacked.logsumexp(1) - attacked.scatter(1, rivals, -torch.inf).logsumexp(1)
        doubt = 1 - pick(clean.softmax(1), step.labels)
        return (boost + self.beta * doubt * divergence(clean, attacked)).mean()


@TERMS.register("gat")
@checked
@dataclass(kw_only=True)
class GAT:
    """λ ‖q - p‖², the term of guided adversarial training (Sriramanan et al., 2020).

    Use it with ``Fit()`` and the attack ``Guided``. λ is ``weight``, times ``boost`` from the
    fraction ``boost_from`` of the run on.
    """

    wants_adversary: ClassVar[bool] = True
    weight: NonNegativeFloat = 10.0
    boost: NonNegativeFloat = 1.0
    boost_from: Share = 0.85

    def __call__(self, step: Step) -> Tensor:
        weight = self.weight * (self.boost if step.progress.fraction >= self.boost_from else 1)
        change = step.logits.softmax(1) - step.adversarial_logits.softmax(1)
        return weight * change.square().sum(1).mean()
