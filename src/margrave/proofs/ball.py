"""The changes that a threat allows, and the least that a linear function takes on them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.rounding import TINY, UNIT, gamma, lengths
from margrave.threats.threat import Norm, Threat


@dataclass(frozen=True)
class Ball:
    """Changes of norm at most ``radius`` between ``low`` ≤ 0 and ``high`` ≥ 0, one row an example.

    They are in the units of the threat's scale. ``reach`` bounds their l2 norm.
    """

    norm: Norm
    radius: float
    boxed: bool
    low: Tensor
    high: Tensor
    reach: Tensor

    @classmethod
    def around(cls, inputs: Tensor, threat: Threat) -> "Ball":
        exact, radius = inputs.double(), threat.radius
        # An attacker may hold the box's ends in either type, so take the wider.
        (low, high), (rough_low, rough_high) = threat.limits(exact), threat.limits(inputs)
        ends = (low.minimum(rough_low.double()), high.maximum(rough_high.double()))
        low, high = (
            ((end - exact) / threat.units(exact) * (1 + 8 * UNIT)).flatten(1) for end in ends
        )
        low, high = low.clamp(-radius, 0), high.clamp(0, radius)
        reach = lengths(torch.maximum(-low, high))
        reach = reach.clamp(max=radius) if threat.norm == "l2" else reach
        return cls(threat.norm, radius, threat.box is not None, low, high, reach)

    def lowest(self, rows: Tensor, iterations: int = 3) -> Tensor:
        """Bound ``rows · δ`` from below, for ``(examples, count, size)`` rows."""
        rounding = 8 * gamma(rows.shape[2] + 16)
        if self.norm == "linf":
            middle, half = (self.low + self.high) / 2, (self.high - self.low) / 2
            value = (rows @ middle[:, :, None] - rows.abs() @ half[:, :, None])[:, :, 0]
            return value - rounding * lengths(rows.detach()) * self.reach[:, None] - TINY
        plain = -self.radius * lengths(rows) * (1 + 8 * UNIT)
        if not self.boxed:
            return plain
        with torch.no_grad():
            steps, time = self._steepest(rows, iterations)
            # Every λ > 0 gives the bound c·δ + λ(‖δ‖² - ε²)/2, at δ = -c/λ clipped to the box.
            used, allowed = steps.square().sum(2) / (2 * time), self.radius**2 / (2 * time)
        gain = (rows * steps).sum(2)
        value = gain + used - allowed - rounding * (gain.abs() + used + allowed) - TINY
        return torch.fmax(value, plain)

    def steepest(self, rows: Tensor) -> Tensor:
        """Return changes that nearly minimise ``rows · δ``."""
        if self.norm == "linf":
            return torch.where(rows > 0, self.low[:, None], self.high[:, None])
        return self._steepest(rows, 6)[0]

    def _steepest(self, rows: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        """Find t = 1/λ by Newton's method: ‖δ‖² is concave and piecewise linear in t²."""
        low, high = self.low[:, None], self.high[:, None]
        squares, room = rows.square(), torch.where(rows > 0, low, high).square()
        squared_time = self.radius**2 / squares.sum(2, keepdim=True).clamp(min=1e-30)
        longest = squared_time * 1e6
        for _ in range(iterations):
            moves = squares * squared_time
            left = self.radius**2 - moves.minimum(room).sum(2, keepdim=True)
            free = (squares * (moves < room)).sum(2, keepdim=True)
            step = (left.clamp(min=0) / free).nan_to_num(0.0, math.inf)
            squared_time = (squared_time + step).minimum(longest)
        time = squared_time.sqrt()
        return (rows * -time).clamp(low, high), time[:, :, 0]
