"""A model as linear maps and nonlinear ones with known slopes, acting on changes of the input."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from margrave.estimates.recording import Weights

Number = float | Tensor


@dataclass(frozen=True, eq=False)
class Linear:
    """``apply(weights, *changes)`` maps batches of changes, so it has no bias.

    ``isometry`` marks a map that keeps every length, whose norm needs no iteration.
    """

    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    apply: Callable[..., Tensor]
    isometry: bool = False


@dataclass(frozen=True, eq=False)
class Nonlinear:
    """A map whose slopes lie in ``slopes(weights)``, or with no inputs, the model's input.

    Only an ``elementwise`` map has a linear part to split off; of any other, LipLT may use no
    more than the largest absolute slope.
    """

    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    slopes: Callable[[Weights], tuple[Number, Number]]
    elementwise: bool = False

    def split(self, weights: Weights, transformed: bool) -> tuple[Number, Number]:
        """Return (c, r) such that the map is c times the identity plus an r-Lipschitz rest."""
        low, high = self.slopes(weights)
        centre, radius = (low + high) / 2, (high - low) / 2
        if transformed and self.elementwise:
            return centre, radius
        return 0.0, max(high, -low)


Node = Linear | Nonlinear


def gain(inputs: tuple[Node, ...], shape: tuple[int, ...], factor: float = 1.0) -> Nonlinear:
    """Return a map of which only the Lipschitz constant is known."""
    return Nonlinear(inputs, shape, lambda _: (-factor, factor))
