"""Kernels at each frequency, and the bands in which frequencies are worked through."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.layers.autodiff import remembered

BYTES_IN_A_BAND = 2**21
FEWEST_IN_A_BAND = 10


@remembered
def half_spectrum(grid: tuple[int, int]) -> Tensor:
    """Return (row, column) frequencies in turns per pixel, in the order of ``Window``."""
    rows = torch.arange(grid[0], dtype=torch.float64) / grid[0]
    columns = torch.arange(grid[1] // 2 + 1, dtype=torch.float64) / grid[1]
    return torch.cartesian_prod(columns, rows).flip(1)


def tap_phases(frequencies: Tensor, size: int, like: Tensor) -> Tensor:
    """Return ``exp(2πi f·t)`` for the taps t of a centred kernel: (frequencies, size²)."""
    dtype = torch.complex128 if like.dtype == torch.float64 else torch.complex64
    return _tap_phases(frequencies, size, dtype, like.device)


@remembered
def _tap_phases(frequencies: Tensor, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    offsets = torch.arange(size, dtype=torch.float64) - size // 2
    angles = 2 * math.pi * frequencies @ torch.cartesian_prod(offsets, offsets).T
    return torch.complex(angles.cos(), angles.sin()).to(device, dtype)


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


def bands(stack: Tensor) -> list[slice]:
    """Cut a stack into even parts that stay in a CPU's cache. A GPU prefers it whole."""
    length = max(BYTES_IN_A_BAND // stack[0].nbytes, FEWEST_IN_A_BAND)
    count = -(-len(stack) // length) if stack.is_cpu else 1
    return [slice(len(stack) * i // count, len(stack) * (i + 1) // count) for i in range(count)]
