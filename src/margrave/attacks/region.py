"""The set of points that a threat allows around each input of a batch."""

import math
from copy import copy

import torch
from torch import Generator, Tensor

from margrave.core.tensors import per_example, precise
from margrave.core.threat import Threat


def lengths(values: Tensor) -> Tensor:
    """Return each example's l2 norm, shaped to broadcast over the batch."""
    return per_example(torch.linalg.vector_norm(values.flatten(1), dim=1), values)


def unit_length(values: Tensor) -> Tensor:
    """Scale each example to l2 norm 1. Zero stays zero."""
    tiny = torch.finfo(values.dtype).tiny
    # Dividing by the peak first keeps the squares of a faint gradient from underflowing.
    values = values / per_example(values.flatten(1).abs().amax(1), values).clamp_min(tiny)
    return values.div_(lengths(values).clamp_min(tiny))


class Region:
    """Balls around ``centres``, cut by the threat's box. ``radii`` replace the threat's radius.

    Projected points have the type of ``centres`` and lie inside in spite of rounding, so a point
    that fools the model needs no repair that might undo it. All else is float32 or better.
    """

    def __init__(self, centres: Tensor, threat: Threat, radii: Tensor | None = None) -> None:
        self.centres = centres = centres.detach()
        self.threat, self.norm = threat, threat.norm
        wide = precise(centres)
        self.units = None if threat.scale is None else threat.units(wide)
        radii = wide.new_full((len(wide),), threat.radius) if radii is None else radii.to(wide)
        eps = torch.finfo(wide.dtype).eps
        # Whoever measures a change again rounds in the inputs' type, and for l2 sums many terms.
        allowance = (2 if self.norm == "linf" else 64) * eps + (
            0.0 if wide is centres else torch.finfo(centres.dtype).eps
        )
        self.radii = per_example(radii, wide) * (1 - allowance)
        self.box = low, high = threat.limits(centres)
        reach = self.raw(self.radii)
        self.low = torch.maximum(self._moved(-reach), low)
        self.high = torch.minimum(self._moved(reach), high)
        self._coarse = False
        if self.norm == "l2":
            rounding = torch.finfo(centres.dtype).eps * lengths(self.scaled(wide))
            self._coarse = wide is not centres or bool((rounding > 1e-3 * self.radii).any())
            if not self._coarse:
                self.radii = self.radii - rounding

    def __getitem__(self, rows: Tensor) -> "Region":
        part = copy(self)
        part.centres, part.radii, part.low, part.high = (
            values.index_select(0, rows)
            for values in (self.centres, self.radii, self.low, self.high)
        )
        return part

    def widened(self, factor: float) -> "Region":
        return Region(self.centres, self.threat, factor * self.radii.flatten())

    def raw(self, changes: Tensor) -> Tensor:
        """Convert changes from the units of the radius to those of the inputs."""
        return changes if self.units is None else changes * self.units

    def scaled(self, changes: Tensor) -> Tensor:
        """Convert changes from the units of the inputs to those of the radius."""
        return changes if self.units is None else changes / self.units

    def changes(self, points: Tensor) -> Tensor:
        """Return the way from the centres to ``points``, in the units of the radius."""
        return self.scaled(points.to(self.radii.dtype) - self.centres)

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the move of size 1 that gains most along ``gradient``."""
        gradient = gradient.to(self.radii.dtype)
        return self.raw(gradient.sign() if self.norm == "linf" else unit_length(self.raw(gradient)))

    def project(self, points: Tensor, *, nearest: bool = False) -> Tensor:
        """Shrink each change into the ball, then clip it to the box.

        Clipping leaves part of an l2 radius unspent; ``nearest`` wins most of that back.
        """
        if self.norm == "l2":
            return self.at(self.changes(points), nearest=nearest)
        return points.to(self.centres.dtype).clamp(self.low, self.high)

    def at(self, changes: Tensor, *, nearest: bool = False) -> Tensor:
        """Return the allowed points for ``changes`` in the units of the radius."""
        if self.norm == "linf":
            return self.project(self.centres + self.raw(changes))
        factor = (self.radii / lengths(changes)).nan_to_num_(1.0).clamp_max_(1)
        move = self.raw(changes * (self._stretched(changes, factor) if nearest else factor))
        points = self._moved(move) if self._coarse else move.add_(self.centres)
        return points.clamp(self.low, self.high)

    def noise(self, generator: Generator, *, uniform: bool = False) -> Tensor:
        """Draw standard normal noise, or uniform noise on [-1, 1], for each input."""
        noise = torch.empty(self.centres.shape)
        if uniform:
            return noise.uniform_(-1, 1, generator=generator).to(self.radii)
        return noise.normal_(generator=generator).to(self.radii)

    def corner(self, noise: Tensor) -> Tensor:
        """Return the extreme point of each ball in the direction of ``noise``."""
        return self.at(self.radii * (noise.sign() if self.norm == "linf" else unit_length(noise)))

    def _moved(self, move: Tensor) -> Tensor:
        """Add ``move`` to the centres, rounding so that no entry moves further than asked."""
        moved = (self.centres + move).to(self.centres.dtype)
        made = moved.to(move.dtype) - self.centres
        return torch.where(made.abs() > move.abs(), moved.nextafter(self.centres), moved)

    def _stretched(self, changes: Tensor, factor: Tensor) -> Tensor:
        """Take a Newton step on t = factor² towards ‖clip(factor · changes)‖ = radius.

        The squared norm is concave in t, so a step from below cannot leave the ball.
        """
        shrunk = changes * factor
        clipped = shrunk.clamp(self.changes(self.low), self.changes(self.high))
        unspent = (self.radii.square() - lengths(clipped).square()).clamp_min_(0)
        free = lengths(changes * (clipped == shrunk)).square()
        gain = (unspent / free).nan_to_num_(0.0, math.inf)
        return (factor.square() + gain).sqrt_().clamp_max_(1)
