"""Convolutions in two or three dimensions as linear maps. One in one dimension has height 1."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.graph.maps import Entrywise, Gather, LinearMap, per_channel

PerAxis = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Convolution(LinearMap):
    """Cross-correlate ``count`` images of ``size`` with ``weight``, giving images of ``result``.

    The images are first continued periodically by ``wrap`` pixels at their far ends, then get
    ``padding`` zeros on every side. With ``transposed`` the map is the adjoint of all that.
    """

    weight: Tensor
    size: PerAxis
    result: PerAxis
    stride: PerAxis = (1, 1)
    padding: PerAxis = (0, 0)
    dilation: PerAxis = (1, 1)
    groups: int = 1
    count: int = 1
    wrap: PerAxis = (0, 0)
    transposed: bool = False

    @property
    def channels(self) -> tuple[int, int]:
        return self.weight.shape[1] * self.groups, self.weight.shape[0]

    @property
    def spans(self) -> PerAxis:
        return tuple(
            d * (k - 1) + 1 for d, k in zip(self.dilation, self.weight.shape[2:], strict=True)
        )

    @property
    def extended(self) -> PerAxis:
        return tuple(n + more for n, more in zip(self.size, self.wrap, strict=True))

    @property
    def sizes(self) -> tuple[int, int]:
        n = self.count * self.channels[0] * math.prod(self.size)
        m = self.count * self.channels[1] * math.prod(self.result)
        return (m, n) if self.transposed else (n, m)

    @property
    def terms(self) -> int:
        taps = math.prod(self.weight.shape[2:])
        return max(self.channels) // self.groups * taps + self.copies

    @property
    def copies(self) -> int:
        """The most times that one pixel occurs in the continued image."""
        return math.prod(-(-e // n) for e, n in zip(self.extended, self.size, strict=True))

    @property
    def cost(self) -> float:
        return super().cost + 7.0 * self.count * self.weight.numel() * math.prod(self.result)

    @cached_property
    def _continuation(self) -> Gather:
        places = torch.zeros((), dtype=torch.long, device=self.weight.device)
        for extended, n in zip(self.extended, self.size, strict=True):
            places = places[..., None] * n + torch.arange(extended, device=places.device) % n
        return Gather(places.flatten(), math.prod(self.size))

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._spread(inputs) if self.transposed else self._correlate(inputs)

    def adjoint(self, outputs: Tensor) -> Tensor:
        return self._correlate(outputs) if self.transposed else self._spread(outputs)

    def _correlate(self, vectors: Tensor) -> Tensor:
        planes = vectors.reshape(-1, math.prod(self.size))
        if any(self.wrap):
            planes = self._continuation(planes)
        images = planes.reshape(-1, self.channels[0], *self.extended)
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        correlate = F.conv2d if len(self.size) == 2 else F.conv3d
        return correlate(images, self.weight.to(vectors), None, *geometry).reshape(len(vectors), -1)

    def _spread(self, vectors: Tensor) -> Tensor:
        axes = zip(self.extended, self.padding, self.spans, self.stride, strict=True)
        unread = [(n + 2 * p - span) % s for n, p, span, s in axes]
        images = vectors.reshape(-1, self.channels[1], *self.result)
        geometry = (self.stride, self.padding, unread, self.groups, self.dilation)
        spread = F.conv_transpose2d if len(self.size) == 2 else F.conv_transpose3d
        planes = spread(images, self.weight.to(vectors), None, *geometry)
        if any(self.wrap):
            planes = self._continuation.adjoint(planes.reshape(-1, math.prod(self.extended)))
        return planes.reshape(len(vectors), -1)

    def entrywise(self, change: Entrywise) -> "Convolution":
        weight = self.weight.double()
        if any(self.wrap) and any(k > n for k, n in zip(self.spans, self.size, strict=True)):
            # Several taps meet in one entry of the matrix, and (Σ w)² ≤ taps · Σ w².
            weight = weight * math.prod(weight.shape[2:]) ** 0.5
        return replace(self, weight=change(weight))

    def scaled(self, factors: Tensor, *, inputs: bool) -> "Convolution | None":
        reads = inputs != self.transposed
        pixels = math.prod(self.size if reads else self.result)
        each = per_channel(factors, self.channels[0 if reads else 1], pixels)
        if each is None:
            return None
        shape = (self.groups, *((1, -1) if reads else (-1, 1)), *[1] * len(self.size))
        grouped = self.weight.unflatten(0, (self.groups, -1)) * each.reshape(shape)
        return replace(self, weight=grouped.flatten(0, 1))
