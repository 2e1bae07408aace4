"""Choose examples class by class, so that a part stands for all however the file is sorted."""

import math

import torch
from torch import Tensor


def draw(labels: Tensor, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """Return a random order of the examples, and a mask on ``share`` of each class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    by_class = order[labels[order].argsort(stable=True)]
    quota = (torch.arange(len(labels) + 1, dtype=torch.float64) * share + 1e-9).floor()
    held = torch.zeros(len(labels), dtype=torch.bool)
    held[by_class] = quota.diff() > 0
    return order, held


def occurrence(values: Tensor) -> Tensor:
    """Count, for each entry, the equal entries before it."""
    order = values.argsort(stable=True)
    counts = values[order].unique_consecutive(return_counts=True)[1]
    ranks = torch.arange(len(values)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    return torch.empty_like(ranks).index_put_((order,), ranks)


def fair_order(labels: Tensor) -> Tensor:
    """Return the positions as they are if the classes are mixed, and else in a stratified order."""
    _, classes, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
    if not (_clustered(classes, counts) or _starts_unevenly(classes, counts)):
        return torch.arange(len(labels))
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(len(labels), generator=generator)
    by_class = shuffled[classes[shuffled].argsort(stable=True)]
    rank = occurrence(classes[by_class])
    # Each class is spread evenly over [0, 1). Its random start gives rare classes their chance.
    start = torch.rand(len(counts), generator=generator, dtype=torch.float64)
    place = (rank + start[classes[by_class]]) / counts[classes[by_class]]
    return by_class[place.argsort(stable=True)]


def _clustered(classes: Tensor, counts: Tensor) -> bool:
    """Tell whether neighbours share a class far more often than they would by chance."""
    total = len(classes)
    if len(counts) in (0, 1, total):
        return False
    changes = int((classes[1:] != classes[:-1]).sum())
    expected = total - 1 - float((counts * (counts - 1)).sum()) / total
    variance = expected * (1 - expected / (total - 1))
    return changes == len(counts) - 1 or changes < expected - 4.5 * math.sqrt(variance) - 1


def _starts_unevenly(classes: Tensor, counts: Tensor) -> bool:
    """Compare the classes of the first 8, 12, 18, ... examples with those of all, by a G-test."""
    freedom = max(0, len(counts) - 1)
    # Shuffled labels pass this threshold about once in 10,000 comparisons.
    threshold = 1.2 * freedom + 4 * math.sqrt(2 * freedom) + 8
    size = 8
    while size < len(classes):
        found = classes[:size].bincount(minlength=len(counts)).double()
        expected = counts.double() * size / len(classes)
        if 2 * found.xlogy(found / expected).sum() > threshold:
            return True
        size += size // 2
    return False
