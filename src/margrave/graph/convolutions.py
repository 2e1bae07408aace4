"""Convolutions as linear maps. One in one dimension has height 1."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.graph.maps import Entrywise, Gather, LinearMap, per_channel

Pair = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Convolution(LinearMap):
    """Cross-correlate ``count`` images of ``size`` with ``weight``, giving images of ``result``.

    The images are first continued periodically by ``wrap`` pixels at their far ends, then get
    ``padding`` zeros on every side. With ``transposed`` the map is the adjoint of all that.
    """

    weight: Tensor
    size: Pair
    result: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    count: int = 1
    wrap: Pair = (0, 0)
    transposed: bool = False

    @property
    def channels(self) -> Pair:
        return self.weight.shape[1] * self.groups, self.weight.shape[0]

    @property
    def spans(self) -> Pair:
        height, width = self.weight.shape[2:]
        return self.dilation[0] * (height - 1) + 1, self.dilation[1] * (width - 1) + 1

    @property
    def extended(self) -> Pair:
        return self.size[0] + self.wrap[0], self.size[1] + self.wrap[1]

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
        rows, columns = (torch.arange(e) % n for e, n in zip(self.extended, self.size, strict=True))
        return Gather((rows[:, None] * self.size[1] + columns).flatten(), math.prod(self.size))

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
        return F.conv2d(images, self.weight.to(vectors), None, *geometry).reshape(len(vectors), -1)

    def _spread(self, vectors: Tensor) -> Tensor:
        axes = zip(self.extended, self.padding, self.spans, self.stride, strict=True)
        unread = [(n + 2 * p - span) % s for n, p, span, s in axes]
        images = vectors.reshape(-1, self.channels[1], *self.result)
        geometry = (self.stride, self.padding, unread, self.groups, self.dilation)
        planes = F.conv_transpose2d(images, self.weight.to(vectors), None, *geometry)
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
        shape = (self.groups, 1, -1, 1, 1) if reads else (self.groups, -1, 1, 1, 1)
        grouped = self.weight.unflatten(0, (self.groups, -1)) * each.reshape(shape)
        return replace(self, weight=grouped.flatten(0, 1))
