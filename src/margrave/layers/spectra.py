"""Kernels at each frequency, and the quickest transform for an image size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from margrave.core.fourier import Window

# Up to this many pixels, one product over both axes beats two thin ones.
MOST_PIXELS_FOR_ONE_PRODUCT = 64
# Measured on a CPU: products win at a side of 128, tie at 224, and lose far at 512.
LONGEST_SIDE_FOR_PRODUCTS = 224
BYTES_IN_A_BAND = 2**21
FEWEST_IN_A_BAND = 10


def half_spectrum(grid: tuple[int, int]) -> Tensor:
    """Return (row, column) frequencies in turns per pixel, in the order of ``Window``."""
    rows = torch.arange(grid[0], dtype=torch.float64) / grid[0]
    columns = torch.arange(grid[1] // 2 + 1, dtype=torch.float64) / grid[1]
    return torch.cartesian_prod(columns, rows).flip(1)


def tap_phases(frequencies: Tensor, size: int, like: Tensor) -> Tensor:
    """Return ``exp(2πi f·t)`` for the taps t of a centred kernel: (frequencies, size²)."""
    offsets = torch.arange(size, dtype=torch.float64) - size // 2
    angles = 2 * math.pi * frequencies @ torch.cartesian_prod(offsets, offsets).T
    dtype = torch.complex128 if like.dtype == torch.float64 else torch.complex64
    return torch.complex(angles.cos(), angles.sin()).to(like.device, dtype)


@dataclass(frozen=True, eq=False)
class Symbol:
    """A kernel as one complex matrix of ``shape`` per frequency. Slicing evaluates those."""

    phases: Tensor
    taps: Tensor
    shape: tuple[int, int]

    @classmethod
    def of(cls, kernel: Tensor, frequencies: Tensor) -> "Symbol":
        rows, columns, size, _ = kernel.shape
        phases = tap_phases(frequencies, size, kernel)
        taps = kernel.reshape(-1, size**2).T
        taps = taps.to(phases.dtype, memory_format=torch.contiguous_format)
        return cls(phases, taps, (rows, columns))

    def __getitem__(self, band: slice) -> Tensor:
        return (self.phases[band] @ self.taps).unflatten(1, self.shape)

    def to(self, dtype: torch.dtype) -> "Symbol":
        return Symbol(self.phases.to(dtype), self.taps.to(dtype), self.shape)


def bands(stack: Tensor, fewest: int = FEWEST_IN_A_BAND) -> list[slice]:
    """Cut a stack into even parts that stay in a CPU's cache. A GPU prefers it whole."""
    length = max(BYTES_IN_A_BAND // stack[0].nbytes, fewest)
    count = -(-len(stack) // length) if stack.is_cpu else 1
    return [slice(len(stack) * i // count, len(stack) * (i + 1) // count) for i in range(count)]


@dataclass(frozen=True, eq=False)
class Transform:
    """``Window``'s transform on flat pixels: ``first``, then ``second`` on each group of rows."""

    frequencies: Tensor
    first: Tensor
    second: Tensor | None

    def filter(self, pixels: Tensor, change: Callable[[slice, Tensor], None], into: Tensor) -> None:
        """Transform ``(width, height, batch, channels)`` pixels, and add 2× the inverse ``into``.

        In between, ``change`` edits the spectra in place, a band of frequencies at a time so that
        the work stays in the cache. A band is ``(frequencies, 2 * batch, channels)``.
        """
        batch, channels = pixels.shape[2:]
        rows = self.first @ pixels.view(self.first.shape[1], -1)
        groups = rows.view(-1, 2 if self.second is None else self.second.shape[1], batch * channels)
        in_a_group = len(self.frequencies) // len(groups)
        for chosen in bands(groups, -(-FEWEST_IN_A_BAND // in_a_group)):
            part, band = groups[chosen], slice(chosen.start * in_a_group, chosen.stop * in_a_group)
            if self.second is None:
                change(band, part.view(-1, 2 * batch, channels))
            else:
                second = self.second.expand(len(part), -1, -1)
                spectra = torch.bmm(second, part)
                change(band, spectra.view(-1, 2 * batch, channels))
                torch.bmm(second.mT, spectra, out=part)
        into.view(self.first.shape[1], -1).addmm_(self.first.T, rows, alpha=2)


@dataclass(frozen=True, eq=False)
class FastTransform:
    """The same filter by the FFT. The image's place in the grid makes no difference to it."""

    frequencies: Tensor
    grid: tuple[int, int]

    def filter(self, pixels: Tensor, change: Callable[[slice, Tensor], None], into: Tensor) -> None:
        half = torch.fft.rfftn(pixels, self.grid, (1, 0), "ortho")
        spectra = torch.cat([half.real, half.imag], 2).contiguous()
        stand_for_two = spectra[1 : (self.grid[1] + 1) // 2].mul_(math.sqrt(2))
        change(slice(None), spectra.flatten(0, 1))
        # Not in place, because the backward pass may keep the changed spectra.
        half = torch.complex(*spectra.chunk(2, 2))
        half[1 : 1 + len(stand_for_two)] /= math.sqrt(2)
        filtered = torch.fft.irfftn(half, self.grid, (1, 0), "ortho")
        into.add_(filtered[: len(into), : into.shape[1]], alpha=2)


@lru_cache(maxsize=128)
def transform_for(
    window: Window, dtype: torch.dtype, device: torch.device
) -> Transform | FastTransform:
    frequencies = half_spectrum(window.grid)
    height, width = window.size
    if max(height, width) > LONGEST_SIDE_FOR_PRODUCTS:
        return FastTransform(frequencies, window.grid)
    if height * width > MOST_PIXELS_FOR_ONE_PRODUCT:
        return Transform(frequencies, *window.matrices(torch.empty(0, dtype=dtype, device=device)))
    impulses = torch.eye(height * width, dtype=torch.float64).view(1, -1, width, height).mT
    matrix = window.transform(impulses)
    # In the first and middle columns the half spectrum still holds both of each conjugate pair.
    row, column = frequencies.T
    paired = (2 * column % 1 == 0) & (2 * row % 1 != 0)
    kept = ~(paired & (row > 0.5))
    matrix[paired] *= math.sqrt(2)
    return Transform(frequencies[kept], matrix[kept].flatten(0, 1).to(device, dtype), None)
