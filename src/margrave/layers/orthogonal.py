"""Cholesky, Cayley and LOT layers: an orthogonalizer on a matrix, or on each frequency's."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.capturing import is_captured
from margrave.graph import fourier
from margrave.layers import orthogonalizers
from margrave.layers.base import (
    CONVOLUTIONS,
    DENSE_LAYERS,
    Constrained,
    Convolution,
    Dense,
    pad_to_multiple,
)
from margrave.layers.spectra import Symbol, half_spectrum


class FourierConvolution(Convolution):
    """Pads with zeros, applies the kernel's constrained symbol at each frequency, and crops."""

    def convolve(self, images: Tensor) -> Tensor:
        window = fourier.centred(images, self.padding)
        matrices = self.derived(window, lambda free: self._matrices(free, window))
        if is_captured():
            return self.biased(fourier.frozen_multiply(images, matrices, self.padding))
        return self.biased(fourier.multiply(images, matrices, window))

    def _matrices(self, free: Tensor, window: fourier.Window) -> Tensor:
        matrices = self.constrain(Symbol.of(free, half_spectrum(window.grid))[:]).mT
        pairs = torch.view_as_real(matrices.resolve_conj())
        return pairs.to(self.weight.dtype).contiguous()


class _Cholesky(Constrained):
    def constrain(self, free: Tensor) -> Tensor:
        return orthogonalizers.cholesky(free)


class _Cayley(Constrained):
    def create_weight(self, *shape: int) -> None:
        super().create_weight(*shape)
        self.size = nn.Parameter(super().free_weight().detach().norm())

    def free_weight(self) -> Tensor:
        free = super().free_weight()
        return self.size * F.normalize(free.flatten(), dim=0, eps=1e-6).view_as(free)

    def constrain(self, free: Tensor) -> Tensor:
        return orthogonalizers.cayley(free)


class _LOT(Constrained):
    def constrain(self, free: Tensor) -> Tensor:
        return orthogonalizers.lot(free)


@DENSE_LAYERS.register("cholesky")
class CholeskyLinear(_Cholesky, Dense):
    """A dense layer with orthonormal rows, or columns if it widens. It reaches all such maps."""


@CONVOLUTIONS.register("cholesky")
class CholeskyConv2d(_Cholesky, FourierConvolution):
    pass


@DENSE_LAYERS.register("cayley")
class CayleyLinear(_Cayley, Dense):
    pass


@CONVOLUTIONS.register("cayley")
class CayleyConv2d(_Cayley, FourierConvolution):
    pass


@DENSE_LAYERS.register("lot")
class LOTLinear(_LOT, Dense):
    pass


@CONVOLUTIONS.register("lot")
class LOTConv2d(_LOT, FourierConvolution):
    pass


class PatchConv2d(nn.Module):
    """Apply one orthogonal dense ``layer`` to each disjoint ``size`` × ``size`` patch.

    Sides that ``size`` does not divide are padded with zeros.
    """

    nonexpansive = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        *,
        bias: bool = True,
        layer: Literal["cholesky", "bro"] = "cholesky",
    ) -> None:
        super().__init__()
        self.size = size
        self.dense: Any = DENSE_LAYERS[layer](in_channels * size**2, out_channels, bias=bias)

    def declaration(self) -> tuple[object, ...]:
        """As ``Constrained.declaration``."""
        return "patch", self.size, self.dense.declaration()

    def forward(self, inputs: Tensor) -> Tensor:
        kernel = self.dense.constrained_weight().unflatten(1, (-1, self.size, self.size))
        images = pad_to_multiple(inputs, self.size)
        if is_captured():
            return F.conv2d(images, kernel, self.dense.bias, self.size)
        # One product, from and to the memory layout of the Fourier layers.
        pixels = images.permute(3, 2, 0, 1).unflatten(1, (-1, self.size))
        patches = pixels.unflatten(0, (-1, self.size)).permute(0, 2, 4, 1, 3, 5).flatten(3)
        outputs = F.linear(patches, kernel.permute(0, 3, 2, 1).flatten(1), self.dense.bias)
        return outputs.permute(2, 3, 1, 0)
