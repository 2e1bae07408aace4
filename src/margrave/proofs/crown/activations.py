"""Linear bounds of the nonlinear operators, on the changes from their values at the anchor.

Each field has one row an example. ``low`` and ``high`` bound the change of each neuron from
``centre``. Rounding is left to the caller, which charges each node a multiple of the rows' norms.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from margrave.graph.operators import Curve, Kink, MaxMin, Operator, Pool

GRID = 9


def dot(rows: Tensor, vectors: Tensor) -> Tensor:
    """Multiply ``(examples, count, size)`` rows by a vector for each example, or for each row."""
    return (rows @ vectors[:, :, None])[:, :, 0] if vectors.ndim == 2 else (rows * vectors).sum(2)


@dataclass(frozen=True)
class Relaxation:
    """An operator of which only the range of its output is used: sorting, softmax, norms."""

    op: Operator
    centre: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, op: Operator, centre: Tensor, low: Tensor, high: Tensor) -> "Relaxation":
        if isinstance(op, MaxMin):
            middle, (first, second) = rotate((low + high) / 2), ((high - low) / 2).chunk(2, 1)
            half = ((first + second) * 0.5**0.5).repeat(1, 2)
            return ReLURelaxation(op, rotate(centre), middle - half, middle + half)
        if isinstance(op, Kink):
            return ReLURelaxation(op, centre, low, high)
        if isinstance(op, Curve):
            return SmoothRelaxation(op, centre, low, high)
        if isinstance(op, Pool) and op.power is None:
            return MaxRelaxation(op, centre, low, high)
        return Relaxation(op, centre, low, high)

    def rotated(self, vectors: Tensor) -> Tensor:
        """Change between the operator's coordinates and its neurons', either way."""
        return vectors

    def looseness(self) -> Tensor:
        """Score the neurons whose ranges are worth tightening; 0 for the others."""
        return torch.zeros_like(self.centre)

    def image(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor] | None:
        """Bound the output's change, given the input's, if the operator allows."""
        return None

    def backward(self, rows: Tensor, alphas: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
        """Return g and d with ``rows · (output's change) ≥ g · (input's change) + d``."""
        return None

    def _monotone_image(self, centre: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        clean = self.op(centre)
        return self.op(centre + low) - clean, self.op(centre + high) - clean


def rotate(vectors: Tensor) -> Tensor:
    """To sums and differences of the two halves, where MaxMin is the identity and abs; or back."""
    first, second = vectors.chunk(2, -1)
    return torch.cat([first + second, first - second], -1) * 0.5**0.5


@dataclass(frozen=True)
class ReLURelaxation(Relaxation):
    """Neurons ``a·z + (1 - a)·ReLU(z)``. ReLU lies above any αz, and below its chord."""

    @cached_property
    def slope(self) -> Tensor:
        if isinstance(self.op, Kink):
            return self.op.slope.to(self.centre)
        return self.centre.new_tensor([1.0, -1.0]).repeat_interleave(self.centre.shape[1] // 2)

    @cached_property
    def leaks(self) -> bool:
        """Whether any slope is not 0. It is asked once, because a GPU waits for the answer."""
        return bool(self.slope.any())

    @cached_property
    def unstable(self) -> Tensor:
        return (self.centre + self.low < 0) & (self.centre + self.high > 0) & (self.slope != 1)

    @cached_property
    def default_alphas(self) -> Tensor:
        return (2 * self.centre + self.low + self.high > 0).to(self.centre)

    @cached_property
    def _chord(self) -> tuple[Tensor, Tensor]:
        low, high = self.centre + self.low, self.centre + self.high
        slope = torch.where(self.unstable, high / (high - low), self.default_alphas)
        height = torch.maximum(low.relu() - slope * low, high.relu() - slope * high)
        return slope, height + slope * self.centre - self.centre.relu()

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """On each side of the kink the change is ``slope · δ + shift`` from ``low`` to ``high``."""
        kink = -self.centre
        # A side that the range misses repeats the other one.
        rising = torch.stack([kink < self.low, kink <= self.high])
        slope = torch.where(rising, 1.0, self.slope)
        shift = (slope - torch.where(kink < 0, 1.0, self.slope)) * self.centre
        low = torch.where(rising, self.low.maximum(kink), self.low)
        return slope, shift, low, torch.where(rising, self.high, self.high.minimum(kink))

    def rotated(self, vectors: Tensor) -> Tensor:
        return rotate(vectors) if isinstance(self.op, MaxMin) else vectors

    def looseness(self) -> Tensor:
        gap = torch.minimum(-(self.centre + self.low), self.centre + self.high)
        return torch.where(self.unstable, gap, 0)

    def image(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.op, MaxMin):
            return self._monotone_image(rotate(self.centre), low, high)
        low, high = self.centre + self.low, self.centre + self.high
        values = torch.stack([low, high, torch.zeros_like(low).clamp(low, high)])
        changes = self.op(values) - self.op(self.centre)
        return changes.amin(0), changes.amax(0)

    def backward(self, rows: Tensor, alphas: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows, leaks = self.rotated(rows), self.leaks
        on_relu = rows * (1 - self.slope) if leaks else rows
        centre, alpha = self.centre, self.default_alphas
        if alphas is not None:
            centre = centre[:, None]
            alpha = torch.where(self.unstable[:, None], alphas.clamp(0, 1), alpha[:, None])
        chord, height = self._chord
        above, below = on_relu.clamp(min=0), on_relu.clamp(max=0)
        offset = dot(above, alpha * centre - centre.relu()) + dot(below, height)
        earlier = torch.addcmul(
            below * chord[:, None], above, alpha.view(len(rows), -1, rows.shape[2])
        )
        return self.rotated(earlier + rows * self.slope if leaks else earlier), offset


@dataclass(frozen=True)
class SmoothRelaxation(Relaxation):
    """Two lines parallel to the chord, placed by a grid and the curve's bounded curvature."""

    op: Curve

    def _range(self, slope: Tensor | float) -> tuple[Tensor, Tensor]:
        """Bound the output's change less ``slope`` times the input's."""
        steps = [self.low.lerp(self.high, place / (GRID - 1)) for place in range(GRID)]
        steps += [(knot - self.centre).clamp(self.low, self.high) for knot in self.op.knots]
        changes = torch.stack(steps)
        rests = self.op(self.centre + changes) - self.op(self.centre) - slope * changes
        spacing, (least, most) = (self.high - self.low) / (GRID - 1), self.op.slopes
        between = (self.op.curvature * spacing**2 / 8).minimum((most - least) * spacing / 4)
        return rests.amin(0) - between, rests.amax(0) + between

    @cached_property
    def _lines(self) -> tuple[Tensor, Tensor, Tensor]:
        rise = self.op(self.centre + self.high) - self.op(self.centre + self.low)
        slope = (rise / (self.high - self.low)).nan_to_num(0.0).clamp(*self.op.slopes)
        lowest, highest = self._range(slope)
        return slope, (lowest + highest) / 2, (highest - lowest) / 2

    def looseness(self) -> Tensor:
        half = self._lines[2]
        return torch.where(half > 1e-6 * (self.high - self.low), half, 0)

    def image(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if self.op.slopes[0] >= 0:
            return self._monotone_image(self.centre, self.low, self.high)
        return self._range(0.0)

    def backward(self, rows: Tensor, alphas: Tensor | None = None) -> tuple[Tensor, Tensor]:
        slope, middle, half = self._lines
        return rows * slope[:, None], dot(rows, middle) - dot(rows.abs(), half)


@dataclass(frozen=True)
class MaxRelaxation(Relaxation):
    """A maximum is at least any entry, and at most the chord of max(top entry, all the rest)."""

    op: Pool

    @cached_property
    def _lines(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        op, centre = self.op, self.centre
        low, high = (op.read(centre + each, -torch.inf) for each in (self.low, self.high))
        windows, clean = op.windows.expand(low.shape), op(centre)
        highest, top = high.max(2, keepdim=True)
        rest = torch.maximum(low.amax(2), high.scatter(2, top, -torch.inf).amax(2))
        likely = windows.gather(2, (low + high).argmax(2, keepdim=True))[:, :, 0]
        top = windows.gather(2, top)[:, :, 0]
        start, end = self.low.gather(1, top), self.high.gather(1, top)
        slope = ((highest[:, :, 0] - rest) / (end - start)).nan_to_num(0.0).clamp(0, 1)
        height = torch.maximum(rest - slope * start, highest[:, :, 0] - slope * end) - clean
        return likely, centre.gather(1, likely) - clean, top, slope, height

    def image(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self._monotone_image(self.centre, low, high)

    def backward(self, rows: Tensor, alphas: Tensor | None = None) -> tuple[Tensor, Tensor]:
        likely, depth, top, slope, height = self._lines
        above, below = rows.clamp(min=0), rows.clamp(max=0)
        earlier = rows.new_zeros(*rows.shape[:2], self.op.size)
        earlier = earlier.scatter_add(2, likely[:, None].expand(rows.shape), above)
        earlier = earlier.scatter_add(2, top[:, None].expand(rows.shape), below * slope[:, None])
        return earlier, dot(above, depth) + dot(below, height)
