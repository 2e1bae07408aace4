"""What attacks maximise: one value per example."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Trial:
    """Points under attack and their logits. ``rows`` places them in the attack's first batch."""

    points: Tensor
    logits: Tensor
    labels: Tensor
    rows: Tensor


Loss = Callable[[Trial], Tensor]


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the label's lead over its best rival, which is negative for a wrong answer."""
    return pick(logits, labels) - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def cross_entropy(trial: Trial) -> Tensor:
    return F.cross_entropy(trial.logits, trial.labels, reduction="none")


def margin(trial: Trial) -> Tensor:
    return -margins(trial.logits, trial.labels)


def dlr(trial: Trial) -> Tensor:
    """The margin over z(1) - z(3), which no scale of the logits alters. Two classes: the margin."""
    if trial.logits.shape[1] < 3:
        return margin(trial)
    top = trial.logits.topk(3).values
    return margin(trial) / (top[:, 0] - top[:, 2] + 1e-12)


def lead_of(targets: Tensor) -> Loss:
    """Return the loss z_target - z_label."""
    return lambda trial: pick(trial.logits, targets[trial.rows]) - pick(trial.logits, trial.labels)


def targeted_dlr(targets: Tensor) -> Loss:
    """Return the target's lead over z(1) - (z(3) + z(4)) / 2; below four classes, the lead."""
    lead = lead_of(targets)

    def loss(trial: Trial) -> Tensor:
        if trial.logits.shape[1] < 4:
            return lead(trial)
        top = trial.logits.topk(4).values
        return lead(trial) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)

    return loss


def divergence_from(clean_logits: Tensor) -> Loss:
    """Return the loss KL(clean ‖ attacked)."""
    clean = clean_logits.log_softmax(1)
    return lambda trial: F.kl_div(
        trial.logits.log_softmax(1), clean[trial.rows], reduction="none", log_target=True
    ).sum(1)


def guided(loss: Loss, clean_logits: Tensor, weight: float) -> Loss:
    """Add ``weight`` times the squared distance from the clean class probabilities."""
    clean = clean_logits.softmax(1)
    return lambda trial: (
        loss(trial) + weight * (trial.logits.softmax(1) - clean[trial.rows]).square().sum(1)
    )


def probability_margin(trial: Trial) -> Tensor:
    return -margins(trial.logits.softmax(1), trial.labels)


LOSSES: dict[str, Loss] = {"ce": cross_entropy, "margin": margin, "dlr": dlr}
