"""Gradient ascent on the free parameters of a bound.

Any value of them is valid, so only the last evaluation, in float64, has to be careful.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from margrave.core.precision import full_precision
from margrave.proofs.crown.crown import CROWN
from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.placing import CPU, for_searching

REVIEWS = 10


class Ascent(CROWN, ABC):
    """Lower bounds of ``rows · δ`` at the output, one row and one parameter vector an example."""

    @abstractmethod
    def start(self, network: RelaxedNetwork, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return first parameters, and a step size for each."""

    @abstractmethod
    def bound(self, network: RelaxedNetwork, rows: Tensor, parameters: Tensor) -> Tensor: ...

    def project(self, parameters: Tensor) -> Tensor:
        return parameters

    def search(
        self, network: RelaxedNetwork, rows: Tensor, needed: Tensor, device: torch.device = CPU
    ) -> Tensor:
        """Search in float32 on ``device``, and return the bounds that the best parameters prove."""
        goal = needed.float() + 1e-4 * needed.abs().float()
        rough = for_searching(network, device)
        with full_precision(device):
            best = _search(self, rough, rows.float().to(device), goal.to(device))
        return self.bound(network, rows, best.cpu().double().nan_to_num(0.0, 0.0, 0.0))


def _search(family: Ascent, rough: RelaxedNetwork, rows: Tensor, goal: Tensor) -> Tensor:
    """Return each row's best parameters. A row stops once it passes its goal, or never will."""
    active, steps = torch.arange(len(rows), device=rows.device), family.steps
    parameters, rates = family.start(rough, rows)
    best, highest = parameters.clone(), torch.full_like(goal, -torch.inf)
    reviewed = highest.clone()
    mean, square = torch.zeros_like(parameters), torch.zeros_like(parameters)
    period = max(4, steps // REVIEWS)
    for step in range(1, steps + 1):
        with torch.enable_grad():
            trial = parameters.detach().requires_grad_()
            values = family.bound(rough, rows[active], trial)
            slopes = torch.zeros_like(trial)
            if values.requires_grad:
                slopes = torch.autograd.grad(values.sum(), trial)[0].nan_to_num_(0.0, 0.0, 0.0)
        better = values.detach() > highest[active]
        best[active] = parameters.where(better[:, None], best[active])
        highest[active] = values.detach().where(better, highest[active])
        # Adam, written out so that finished rows can leave.
        mean.lerp_(slopes, 0.2)
        square.lerp_(slopes.square(), 0.05)
        decay = (1 - step / (steps + 1)) * (1 - 0.95**step) ** 0.5 / (1 - 0.8**step)
        move = (mean * rates).div_(square.sqrt().add_(1e-20))
        parameters = family.project(parameters.add(move, alpha=decay))
        if step % period == 0:
            gained, lacking = (highest - reviewed)[active], (goal - highest)[active]
            keep = (lacking > 0) & ~(gained * (steps - step) / period * 2 < lacking)
            keep |= (lacking > 0) & (step < 3 * period)
            keep = keep.nonzero()[:, 0]
            reviewed, active = highest.clone(), active[keep]
            if not len(active):
                break
            parameters, rates, mean, square = (x[keep] for x in (parameters, rates, mean, square))
            rough = rough.take(keep, torch.float32)
    return best
