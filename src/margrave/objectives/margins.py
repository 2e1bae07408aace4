"""Terms that reward certifiable margins, to add to ``Fit``."""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.attacks.losses import margins
from margrave.core.settings import checked
from margrave.objectives.step import TERMS, Step


@TERMS.register("gloro")
@checked
@dataclass(kw_only=True)
class GloRo:
    """``logsumexp(z, z⊥) - logsumexp(z)``: the cost of a reject class (Leino et al., ICML 2021).

    z⊥ is the most that a rival of the predicted class could reach within the training radius.
    """

    weight: float = 1.0

    def __call__(self, step: Step) -> Tensor:
        predicted = step.logits.argmax(1)
        reachable = step.logits + step.threat.radius * step.estimate.pairs(predicted)
        reject = reachable.scatter(1, predicted[:, None], -torch.inf).amax(1)
        return self.weight * torch.nn.functional.softplus(reject - step.logits.logsumexp(1)).mean()


@TERMS.register("certificate_regularisation")
@checked
@dataclass(kw_only=True)
class CertificateRegularisation:
    """``-max(0, margin)``: a reward that never fades (Singla et al., ICLR 2022).

    It suits networks whose Lipschitz constant is fixed; any other would just scale its logits.
    """

    weight: float = 0.1

    def __call__(self, step: Step) -> Tensor:
        return -self.weight * margins(step.logits, step.labels).relu().mean()
