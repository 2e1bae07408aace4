"""Linear maps on batches of flat vectors. Weights keep their stored type until they are used."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.graph import fourier
from margrave.graph.rounding import gamma, product, up

Entrywise = Callable[[Tensor], Tensor]


class LinearMap(ABC):
    """A matrix that is applied without being formed: ``(batch, n)`` to ``(batch, m)``."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int]:
        """The lengths n and m."""

    @property
    @abstractmethod
    def terms(self) -> int:
        """The longest sum behind one entry of the map or of its adjoint."""

    @property
    def cost(self) -> float:
        """The time for one vector, in operations of a large matrix product."""
        return 30.0 * sum(self.sizes)

    @abstractmethod
    def __call__(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def adjoint(self, outputs: Tensor) -> Tensor: ...

    def entrywise(self, change: Entrywise) -> "LinearMap | None":
        """Return the map with ``change`` (abs or square) applied to its entries, if it can."""
        return None

    def scaled(self, factors: Tensor, *, inputs: bool) -> "LinearMap | None":
        """Return the map with a factor on each input or output, if its weights can absorb it."""
        return None

    @cached_property
    def magnitude(self) -> float:
        """Bound the norm of the matrix of absolute values, by its row and column sums."""
        absolute = self.entrywise(torch.abs)
        if absolute is None:
            return float("inf")
        n, m = self.sizes
        rows = absolute(torch.ones(1, n, dtype=torch.float64)).max()
        columns = absolute.adjoint(torch.ones(1, m, dtype=torch.float64)).max()
        return product(up(float(rows) ** 0.5), up(float(columns) ** 0.5), 1 + gamma(self.terms + 2))


def per_channel(factors: Tensor, channels: int, after: int) -> Tensor | None:
    """Return one factor for each channel of ``(..., channels, after)``, if they have that form."""
    grid = factors.view(-1, channels, after)
    return grid[0, :, 0] if (grid == grid[:1, :, :1]).all() else None


@dataclass(frozen=True, eq=False)
class Gather(LinearMap):
    """Copy the entries at ``index``. The index ``size`` stands for a zero."""

    index: Tensor
    size: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.size, len(self.index)

    @cached_property
    def copies(self) -> Tensor:
        return torch.bincount(self.index, minlength=self.size + 1)[: self.size]

    @cached_property
    def terms(self) -> int:
        return int(self.copies.max())

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.pad(inputs, (0, 1)).gather(1, self.index.expand(len(inputs), -1))

    def adjoint(self, outputs: Tensor) -> Tensor:
        sums = outputs.new_zeros(len(outputs), self.size + 1)
        return sums.scatter_add_(1, self.index.expand(len(outputs), -1), outputs)[:, :-1]

    def entrywise(self, change: Entrywise) -> "Gather":
        return self


@dataclass(frozen=True, eq=False)
class Scale(LinearMap):
    """Multiply by one number, or by one for each entry."""

    factor: Tensor
    size: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def terms(self) -> int:
        return 1

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor.to(inputs)

    def adjoint(self, outputs: Tensor) -> Tensor:
        return self(outputs)

    def entrywise(self, change: Entrywise) -> "Scale":
        return replace(self, factor=change(self.factor))

    def scaled(self, factors: Tensor, *, inputs: bool) -> "Scale":
        return replace(self, factor=self.factor * factors)


@dataclass(frozen=True, eq=False)
class Dense(LinearMap):
    """Apply ``weight``, ``(groups, m, k)``, along axis k of ``(groups, before, k, after)``."""

    weight: Tensor
    before: int = 1
    after: int = 1

    @property
    def sizes(self) -> tuple[int, int]:
        groups, m, k = self.weight.shape
        return groups * self.before * k * self.after, groups * self.before * m * self.after

    @property
    def terms(self) -> int:
        return max(self.weight.shape[1:])

    @property
    def cost(self) -> float:
        return super().cost + 2.0 * self.weight.numel() * self.before * self.after

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._times(self.weight.to(inputs), inputs)

    def adjoint(self, outputs: Tensor) -> Tensor:
        return self._times(self.weight.to(outputs).mT, outputs)

    def _times(self, weight: Tensor, vectors: Tensor) -> Tensor:
        groups, _, k = weight.shape
        if groups == self.after == 1:
            return (vectors.reshape(-1, k) @ weight[0].T).view(len(vectors), -1)
        blocks = vectors.reshape(len(vectors), groups, self.before, k, self.after)
        return torch.einsum("gmk,ngbka->ngbma", weight, blocks).flatten(1)

    def entrywise(self, change: Entrywise) -> "Dense":
        return replace(self, weight=change(self.weight.double()))

    def scaled(self, factors: Tensor, *, inputs: bool) -> "Dense | None":
        each = per_channel(factors, self.weight.shape[2 if inputs else 1], self.after)
        if each is None:
            return None
        return replace(self, weight=self.weight * (each if inputs else each[:, None]))


@dataclass(frozen=True, eq=False)
class Fourier(LinearMap):
    """An operator of ``graph.fourier``: a reflection across ``matrices``, or their product."""

    matrices: Tensor
    window: fourier.Window
    reflects: bool

    @property
    def sizes(self) -> tuple[int, int]:
        pixels = self.window.size[0] * self.window.size[1]
        channels = self.matrices.shape
        return pixels * channels[1], pixels * channels[1 if self.reflects else 2]

    @property
    def terms(self) -> int:
        # 32 more cover the rounding of the transforms' own entries.
        return 2 * max(*self.matrices.shape[1:3], *self.window.grid) + 32

    @property
    def cost(self) -> float:
        return 10 * super().cost + 8.0 * self.matrices.numel()

    def _images(self, vectors: Tensor) -> Tensor:
        return vectors.reshape(len(vectors), -1, *self.window.size)

    def __call__(self, inputs: Tensor) -> Tensor:
        operator = fourier.reflect if self.reflects else fourier.multiply
        return operator(self._images(inputs), self.matrices.to(inputs), self.window).flatten(1)

    def adjoint(self, outputs: Tensor) -> Tensor:
        if self.reflects:
            return self(outputs)
        spectra = self.window.transform(self._images(outputs))
        pulled = fourier.times_adjoint(spectra, self.matrices.to(outputs))
        return self.window.inverse(pulled).flatten(1)
