"""Scores on the validation split, for curves and for choosing an epoch. None is a proof."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

from margrave.attacks.driver import find_breaks, suited
from margrave.attacks.pgd import PGD
from margrave.core import collectives
from margrave.core.evaluation import judging, logits_of, to_model
from margrave.core.outputs import unsquashed_logits
from margrave.data.split import Split
from margrave.estimates import Estimator
from margrave.estimates.intervals import IntervalNetwork, box_around
from margrave.objectives.noise import gaussian
from margrave.threats.threat import Threat

# Never the training adversary: one that stops early would flatter the model.
FULL_ATTACK = PGD(steps=20, loss="margin")


def validate(
    model: nn.Module,
    split: Split,
    threat: Threat,
    *,
    batch_size: int,
    estimator: Estimator | None,
    attacked_examples: int,
    sigma: float | None = None,
    intervals: IntervalNetwork | None = None,
    balance: bool = False,
) -> dict[str, float]:
    """Return the clean accuracy, and the estimated and attacked ones where they are asked for.

    With ``balance``, each is a mean over the classes.
    """
    generator, attack = Generator().manual_seed(0), suited(threat, FULL_ATTACK)

    def clean_and_estimated(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            logits = unsquashed_logits(model, inputs)
            reach = threat.radius * estimate.pairs(labels) if estimate else 0
            clean, held = (each.argmax(1) == labels for each in (logits, logits + reach))
            if intervals:
                margins = intervals(box_around(inputs, threat), labels).margins
                by_intervals = (margins > 0).sum(1) == margins.shape[1] - 1
                held = held | by_intervals if estimate else by_intervals
        return torch.stack([clean, held])

    def survives(inputs: Tensor, labels: Tensor) -> Tensor:
        broken = find_breaks(attack, model, inputs, labels, threat, generator)
        with torch.no_grad():
            return ((logits_of(model, inputs).argmax(1) == labels) & ~broken)[None]

    def noisy(inputs: Tensor, labels: Tensor) -> Tensor:
        noise = gaussian(inputs, threat, sigma or 0, 1, generator)[0]
        with torch.no_grad():
            return (logits_of(model, (inputs + noise).to(inputs.dtype)).argmax(1) == labels)[None]

    with judging(model):
        with torch.no_grad():
            estimate = estimator(advance=False) if estimator else None
        clean, estimated = _shares(model, split, batch_size, clean_and_estimated, 2, balance)
        scores = {"clean": clean} | ({"estimated": estimated} if estimate or intervals else {})
        if sigma:
            (scores["noisy"],) = _shares(model, split, batch_size, noisy, 1, balance)
        if attacked_examples:
            sample = split.sample(attacked_examples)
            (scores["attacked"],) = _shares(model, sample, batch_size, survives, 1, balance)
    return {f"validation_{name}_accuracy": score for name, score in scores.items()}


def _shares(
    model: nn.Module,
    split: Split,
    batch_size: int,
    tests: Callable[[Tensor, Tensor], Tensor],
    count: int,
    balance: bool,
) -> list[float]:
    """Return the share of examples that pass each of ``count`` tests, each example seen once."""
    passed = torch.zeros(count, dtype=torch.float64)
    sizes = split.labels.cpu().bincount().double()
    weights = 1 / sizes if balance else torch.ones_like(sizes)
    for inputs, labels in split.subset(collectives.share(len(split))).batches(batch_size):
        inputs = to_model(inputs, model)
        passed += tests(inputs, labels.to(inputs.device)).cpu().double() @ weights[labels.cpu()]
    total = int(sizes.count_nonzero()) if balance else len(split)
    return (collectives.total(passed) / total).tolist()
