"""Kernels at each frequency, and the quickest transform for an image size."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from margrave.core.fourier import Window

# Up to this many pixels, one product over both axes beats two thin ones.
MOST_PIXELS_FOR_ONE_PRODUCT = 64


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


def symbols(kernel: Tensor, frequencies: Tensor) -> Tensor:
    """Evaluate a ``(rows, columns, k, k)`` kernel: one complex matrix per frequency."""
    phases = tap_phases(frequencies, kernel.shape[-1], kernel)
    taps = kernel.flatten(2).flatten(0, 1).T.to(phases.dtype, memory_format=torch.contiguous_format)
    return (phases @ taps).unflatten(1, kernel.shape[:2])


@dataclass(frozen=True, eq=False)
class Transform:
    """``Window``'s transform on flat pixels: ``first``, then ``second`` on each group of rows."""

    frequencies: Tensor
    first: Tensor
    second: Tensor | None

    def forward(self, pixels: Tensor) -> Tensor:
        """Map ``(width, height, batch, channels)`` to ``(frequencies, 2 * batch, channels)``."""
        batch, channels = pixels.shape[2:]
        spectra = self.first @ pixels.view(self.first.shape[1], -1)
        if self.second is not None:
            groups = spectra.view(len(self.first) // 2, self.second.shape[1], -1)
            spectra = torch.bmm(self.second.expand(len(groups), -1, -1), groups)
        return spectra.view(len(self.frequencies), 2 * batch, channels)

    def add_inverse(self, pixels: Tensor, spectra: Tensor, weight: float) -> None:
        """Add ``weight`` times the inverse of ``spectra`` to ``pixels``, in place."""
        if self.second is not None:
            groups = spectra.view(len(self.first) // 2, len(self.second), -1)
            spectra = torch.bmm(self.second.T.expand(len(groups), -1, -1), groups)
        flat = pixels.view(self.first.shape[1], -1)
        flat.addmm_(self.first.T, spectra.view(len(self.first), -1), alpha=weight)


@lru_cache(maxsize=128)
def transform_for(window: Window, dtype: torch.dtype, device: torch.device) -> Transform:
    frequencies = half_spectrum(window.grid)
    height, width = window.size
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
