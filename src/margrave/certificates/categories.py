"""A row is proved under changes of category by proving it and each of its variants."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from margrave.certificates.radii import Prover
from margrave.core.evaluation import judging

# Given inputs, labels and open classes: the classes that stay open, the losses, who was refuted.
Attempt = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def least_radii(prover: Prover, inputs: Tensor, predictions: Tensor, radii: Tensor) -> Tensor:
    """Lower each row's ``(batch, classes)`` radii to the least among its variants."""
    for rows, _, each in _variants(prover, inputs, predictions):
        radii = radii.scatter_reduce(0, rows[:, None].expand_as(each), each, "amin")
    if not prover.units.any():  # No number moves, so any margin holds at any radius.
        return radii.masked_fill(radii > 0, math.inf)
    return radii


def attempt_variants(
    prover: Prover, attempt: Attempt, inputs: Tensor, labels: Tensor, wanted: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Attempt each row and those of its variants that the global bound leaves open.

    A row's hardest variant comes first, and the first that fails ends the work on that row.
    """
    owners = torch.arange(len(inputs))
    parts = [(owners, inputs, wanted, torch.full((len(inputs),), math.inf, dtype=torch.float64))]
    with judging(prover.model):
        for rows, variants, each in _variants(prover, inputs, labels):
            left = wanted[rows] & ~(each > prover.threat.radius)
            kept = left.any(1)
            parts.append((rows[kept], variants[kept], left[kept], each[kept].amin(1)))
    owners, points, open_classes, radii = map(torch.cat, zip(*parts, strict=True))

    refuted = torch.zeros(len(inputs), dtype=torch.bool).index_fill(0, owners[radii <= 0], True)
    failed = refuted.clone()
    losses = torch.zeros(len(inputs), dtype=torch.float64).masked_fill(failed, math.inf)
    queue = _in_turns(owners, radii)
    while len(queue := queue[~failed[owners[queue]]]):
        jobs, queue = queue[:size], queue[size:]
        rows = owners[jobs]
        still_open, lost, broken = attempt(points[jobs], labels[rows], open_classes[jobs])
        failed[rows[still_open.any(1)]], refuted[rows[broken]] = True, True
        losses.scatter_reduce_(0, rows, lost, "amax")
    return wanted & failed[:, None], losses, refuted.nonzero()[:, 0]


def _variants(
    prover: Prover, inputs: Tensor, answers: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield rows, their variants, and the radii within which these keep the row's answer."""
    assert prover.threat.swaps is not None
    for rows, _, variants in prover.threat.swaps.variants(inputs.cpu(), prover.batch_size):
        margins = prover.margins(variants)
        radii = prover.radii(margins, prover.constants)
        radii = radii.where((margins.predictions == answers[rows])[:, None], 0.0)
        yield rows, variants, radii.scatter(1, answers[rows, None], math.inf)


def _in_turns(owners: Tensor, radii: Tensor) -> Tensor:
    """Order the jobs: every row's smallest radius, then every row's second smallest, and so on."""
    order = radii.argsort(stable=True)
    order = order[owners[order].argsort(stable=True)]
    turns = torch.arange(len(order)) - torch.searchsorted(owners[order], owners[order])
    return order[turns.argsort(stable=True)]
