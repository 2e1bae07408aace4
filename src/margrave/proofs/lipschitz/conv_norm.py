"""The norm of a convolution, from the circular convolution that contains it.

A strided circular convolution is one matrix per frequency, with the phases of the stride as
extra input channels. A zero-padded layer is a submatrix of it once the torus is large enough
that no tap wraps round onto data.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from margrave.graph.convolutions import Convolution
from margrave.graph.fourier import phases
from margrave.graph.rounding import UNIT, length, product, total, up
from margrave.proofs.lipschitz.matrices import ENTRIES_AT_ONCE, complex_norm, spectral_norm

# Beyond this many frequencies an axis, a coarser grid and a factor for its gaps are cheaper.
# For two and three dimensions: the least, the least for each degree of the symbol, and the most
# that a circular layer gets in order to be measured exactly.
GRIDS = {2: (40, 16, 256), 3: (16, 8, 32)}


@dataclass(frozen=True)
class _Axis:
    """``count`` frequencies, ``stride`` phases, and the price of using this torus."""

    count: int
    stride: int
    factor: float = 1.0


def convolution_norm(layer: Convolution) -> float:
    axes = [_axis(layer, axis) for axis in range(len(layer.size))]
    bound = _torus_norm(layer, axes)
    if any(layer.wrap) and any(axis.factor > 1 for axis in axes):
        unwrapped = replace(layer, size=layer.extended, wrap=(0,) * len(axes))
        bound = min(bound, product(up(math.sqrt(layer.copies)), convolution_norm(unwrapped)))
    return bound


def _axis(layer: Convolution, axis: int) -> _Axis:
    n, span, stride = layer.size[axis], layer.spans[axis], layer.stride[axis]
    if layer.wrap[axis]:
        stride = math.gcd(stride, n)
        repeats = -(-layer.result[axis] * stride // n)
        count, factor = n // stride, up(math.sqrt(repeats)) if repeats > 1 else 1.0
    else:
        count, factor = -(-(n + min(layer.padding[axis], span - 1)) // stride), 1.0
    degree = (span - 1) // stride
    if degree == 0:
        return _Axis(1, stride, factor)
    least, per_degree, exact = GRIDS[len(layer.size)]
    coarse = max(least, per_degree * degree)
    if count > coarse and not (layer.wrap[axis] and count <= exact):
        # A trigonometric polynomial falls from its peak no faster than this cosine.
        gaps = up(1 / math.cos(math.pi * degree / (2 * coarse)))
        return _Axis(coarse, stride, product(factor, gaps))
    return _Axis(count, stride, factor)


def _waves(axis: _Axis, taps: int, dilation: int, frequencies: int) -> Tensor:
    """Return each tap's factor at each frequency, in its phase: ``(frequencies, phases, taps)``."""
    offsets = dilation * torch.arange(taps)
    used = (offsets % axis.stride).unique()
    own_phase = offsets % axis.stride == used[:, None]
    return phases(frequencies, offsets // axis.stride, axis.count)[:, None] * own_phase


def _torus_norm(layer: Convolution, axes: list[_Axis]) -> float:
    weight = layer.weight.double().unflatten(0, (layer.groups, -1))
    # (frequency, phase, tap), with the axes merged in each. Symmetry halves the last axis.
    waves = torch.ones(1, 1, 1, dtype=torch.complex128)
    for place, axis in enumerate(axes):
        frequencies = axis.count // 2 + 1 if place == len(axes) - 1 else axis.count
        along = _waves(axis, weight.shape[3 + place], layer.dilation[place], frequencies)
        waves = torch.einsum("fpi,gqj->fgpqij", waves, along).flatten(4).flatten(2, 3).flatten(0, 1)
    taps = weight.flatten(3)
    entries = taps[..., 0].numel() * waves.shape[1]
    largest = 0.0
    for part in waves.split(max(1, ENTRIES_AT_ONCE // entries)):
        real, imaginary = (
            torch.einsum("goct,fpt->fgocp", taps, each).flatten(3).flatten(0, 1)
            for each in (part.real, part.imag)
        )
        found = complex_norm(real, imaginary) if imaginary.any() else spectral_norm(real)
        largest = max(largest, found)
    tap_sizes = total(*(length(tap) for tap in taps.unbind(3)))
    rounding = product((2 * taps.shape[3] + 32 * len(axes)) * UNIT, tap_sizes)
    return product(total(largest, rounding), *(axis.factor for axis in axes))
