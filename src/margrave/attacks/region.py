"""The set of points that a threat allows around each input of a batch."""

import math
from copy import copy

import torch
from torch import Generator, Tensor

from margrave.core.tensors import per_example, precise
from margrave.threats.threat import Threat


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
    """Balls around ``inputs``, cut by the threat's box. ``radii`` replace the threat's radius.

    Projected points have the type ``dtype``, by default that of the inputs. They lie inside in
    spite of rounding, so a point that fools the model needs no repair that might undo it.
    Distances are from ``origins``, the inputs as given; ``centres`` are the nearest points to them.
    Where ``dtype`` has no point in a ball, the rounded input stands in for one.
    All else is float32 or better.
    """

    def __init__(
        self,
        inputs: Tensor,
        threat: Threat,
        radii: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rounded = inputs.detach().to(dtype or inputs.dtype)
        common = torch.promote_types(inputs.dtype, rounded.dtype)
        self.origins = wide = precise(inputs.detach().to(common))
        self.threat, self.norm = threat, threat.norm
        self.units = None if threat.scale is None else threat.units(wide)
        radii = wide.new_full((len(wide),), threat.radius) if radii is None else radii.to(wide)
        # Whoever measures a change again rounds, also in the scale, and for l2 sums many terms.
        roundings = 64 if self.norm == "l2" else 2 if self.units is None else 4
        allowance = roundings * torch.finfo(wide.dtype).eps
        allowance += 0.0 if common == wide.dtype else torch.finfo(common).eps
        self.radii = per_example(radii, wide) * (1 - allowance)

        self.box = low, high = threat.inner_limits(rounded)
        boxed = rounded.clamp(low, high).where(low <= high, rounded)
        offsets = per_example(threat.size(boxed - wide), wide)
        self.centres = boxed.where(offsets <= self.radii, rounded)
        reach = self.raw(self.radii)
        self.low = self._moved(-reach).maximum(low).minimum(self.centres)
        self.high = self._moved(reach).minimum(high).maximum(self.centres)
        self._coarse = rounded.dtype != wide.dtype
        if self.norm == "l2":
            self._allow_for_rounding(offsets)

    def __getitem__(self, rows: Tensor) -> "Region":
        part = copy(self)
        part.origins, part.centres, part.radii, part.low, part.high = (
            values.index_select(0, rows)
            for values in (self.origins, self.centres, self.radii, self.low, self.high)
        )
        return part

    def widened(self, factor: float) -> "Region":
        return Region(self.origins, self.threat, factor * self.radii.flatten(), self.centres.dtype)

    def raw(self, changes: Tensor) -> Tensor:
        """Convert changes from the units of the radius to those of the inputs."""
        return changes if self.units is None else changes * self.units

    def scaled(self, changes: Tensor) -> Tensor:
        """Convert changes from the units of the inputs to those of the radius."""
        return changes if self.units is None else changes / self.units

    def changes(self, points: Tensor) -> Tensor:
        """Return the way from the inputs to ``points``, in the units of the radius."""
        return self.scaled(points.to(self.radii.dtype) - self.origins)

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
            return self.project(self.origins + self.raw(changes))
        factor = (self.radii / lengths(changes)).nan_to_num_(1.0).clamp_max_(1)
        move = self.raw(changes * (self._stretched(changes, factor) if nearest else factor))
        points = self._moved(move) if self._coarse else move.add_(self.origins)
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

    def _allow_for_rounding(self, offsets: Tensor) -> None:
        """Shrink l2 radii by what rounding may add, or else round every move towards the centre."""
        # An entry ends no further away than its move or its centre, so their squares add up.
        spent = (offsets / self.radii).nan_to_num_(0.0).clamp_max_(1)
        self.radii = self.radii * (1 - spent.square()).sqrt()
        if not self._coarse:
            rounding = torch.finfo(self.radii.dtype).eps * lengths(self.scaled(self.origins))
            coarse = rounding > 1e-3 * self.radii
            self.radii = self.radii - rounding.masked_fill(coarse, 0)
            # A GPU rounds with care in any case, which costs less than waiting for the answer.
            self._coarse = not coarse.is_cpu or bool(coarse.any())

    def _moved(self, move: Tensor) -> Tensor:
        """Add ``move`` to the inputs. An entry that rounds too far steps back to the centre."""
        moved = (self.origins + move).to(self.centres.dtype)
        made = moved.to(move.dtype) - self.origins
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
