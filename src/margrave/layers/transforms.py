"""The quickest way to ``Window``'s transform for an image size.

Pixels are ``(width, height, batch, channels)`` and spectra ``(frequencies, 2, batch, channels)``.
A transform is given a few examples at a time, and may return any strides.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from margrave.graph.fourier import Window
from margrave.layers.spectra import half_spectrum

# Up to this many pixels, one product over both axes beats two thin ones.
MOST_PIXELS_FOR_ONE_PRODUCT = 64
# Measured on a CPU: products win at a side of 128, tie at 224, and lose far at 512.
LONGEST_SIDE_FOR_PRODUCTS = 224


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    """Multiply along the first axis, batched over the second; the result has those swapped.

    Many small products stay in the cache and share out well. One long product does neither.
    """
    return torch.bmm(matrix.expand(stack.shape[1], -1, -1), stack.transpose(0, 1))


@dataclass(eq=False)
class _OneProduct:
    frequencies: Tensor
    matrix: Tensor
    size: tuple[int, int]

    def forward(self, pixels: Tensor) -> Tensor:
        return _each(self.matrix, pixels.flatten(0, 1)).transpose(0, 1).unflatten(0, (-1, 2))

    def inverse(self, spectra: Tensor) -> Tensor:
        pixels = _each(self.matrix.T, spectra.flatten(0, 1))
        return pixels.transpose(0, 1).unflatten(0, self.size[::-1])


class _TwoProducts:
    def __init__(self, frequencies: Tensor, across: Tensor, down: Tensor) -> None:
        self.frequencies, self.across, self.down = frequencies, across, down
        # Reordered, so that the first product's result is a batch of matrices for the second.
        self._across = across.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1)
        self._down = down.unflatten(1, (2, -1)).mT.flatten(1)

    def forward(self, pixels: Tensor) -> Tensor:
        half = _each(self._across, pixels.flatten(2))
        spectra = _each(self._down, half.view(self.down.shape[1], -1, half.shape[2]))
        return spectra.view(-1, 2, *pixels.shape[2:])

    def inverse(self, spectra: Tensor) -> Tensor:
        columns = spectra.flatten(2).flatten(0, 1).unflatten(0, (-1, len(self.down)))
        half = _each(self.down.T, columns.transpose(0, 1))
        pixels = _each(self.across.T, half.view(len(self.across), -1, half.shape[2]))
        return pixels.transpose(0, 1).unflatten(2, spectra.shape[2:])


@dataclass(eq=False)
class _FFT:
    """The image's place in the grid makes no difference to a convolution, so it stays at 0."""

    frequencies: Tensor
    window: Window

    @property
    def _stand_for_two(self) -> slice:
        return slice(1, (self.window.grid[1] + 1) // 2)

    def forward(self, pixels: Tensor) -> Tensor:
        half = torch.fft.rfftn(pixels, self.window.grid, (1, 0), "ortho")
        half[self._stand_for_two] *= math.sqrt(2)
        return torch.view_as_real(half).movedim(-1, 2).flatten(0, 1)

    def inverse(self, spectra: Tensor) -> Tensor:
        half = torch.complex(*spectra.unbind(1)).unflatten(0, (-1, self.window.grid[0]))
        half[self._stand_for_two] /= math.sqrt(2)
        height, width = self.window.size
        return torch.fft.irfftn(half, self.window.grid, (1, 0), "ortho")[:width, :height]


Transform = _OneProduct | _TwoProducts | _FFT


@lru_cache(maxsize=128)
def transform_for(window: Window, dtype: torch.dtype, device: torch.device) -> Transform:
    frequencies = half_spectrum(window.grid)
    height, width = window.size
    if max(height, width) > LONGEST_SIDE_FOR_PRODUCTS:
        return _FFT(frequencies, window)
    if height * width > MOST_PIXELS_FOR_ONE_PRODUCT:
        like = torch.empty(0, dtype=dtype, device=device)
        return _TwoProducts(frequencies, *window.matrices(like))
    impulses = torch.eye(height * width, dtype=torch.float64).view(1, -1, width, height).mT
    matrix = window.transform(impulses)
    # In the first and middle columns the half spectrum still holds both of each conjugate pair.
    row, column = frequencies.T
    paired = (2 * column % 1 == 0) & (2 * row % 1 != 0)
    kept = ~(paired & (row > 0.5))
    matrix[paired] *= math.sqrt(2)
    return _OneProduct(frequencies[kept], matrix[kept].flatten(0, 1).to(device, dtype), window.size)
