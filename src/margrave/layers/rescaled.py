"""Layers made 1-Lipschitz by a diagonal rescaling.

AOL is by Prach and Lampert (ECCV 2022), SLL by Araujo et al. (ICLR 2023).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.layers.base import (
    CONVOLUTIONS,
    DENSE_LAYERS,
    Constrained,
    Convolution,
    Dense,
    resized,
)


def _rescaled_rows(weight: Tensor, log_balance: Tensor | None = None) -> Tensor:
    """Divide row i by the root of ``Σ_j |AAᵀ|_ij q_j / q_i``, which leaves a norm of at most 1.

    For a kernel the sum runs over all shifts too. q is ``exp(log_balance)``, or 1.
    """
    if weight.ndim == 2:
        overlaps = (weight @ weight.T).abs()
    else:
        overlaps = F.conv2d(weight, weight, padding=weight.shape[-1] - 1).abs().sum((2, 3))
    if log_balance is not None:
        overlaps = overlaps * (log_balance - log_balance[:, None]).clamp(max=30).exp()
    return weight * (overlaps.sum(1) + 1e-6).rsqrt().view(-1, *[1] * (weight.ndim - 1))


class _AOL(Constrained):
    def constrain(self, free: Tensor) -> Tensor:
        return _rescaled_rows(free.transpose(0, 1)).transpose(0, 1)


@DENSE_LAYERS.register("aol")
class AOLLinear(_AOL, Dense):
    pass


@CONVOLUTIONS.register("aol")
class AOLConv2d(_AOL, Convolution):
    pass


class _SLL(Constrained):
    """``x - 2 Aᵀ relu(A x + b)`` with ‖A‖ ≤ 1, then padded or cut to the output's width."""

    def create_weight(self, *shape: int) -> None:
        super().create_weight(*shape)
        self.log_balance = nn.Parameter(torch.zeros(shape[0]))

    def constrain(self, free: Tensor) -> Tensor:
        return _rescaled_rows(free, self.log_balance.to(free.dtype))


@DENSE_LAYERS.register("sll")
class SLLLinear(_SLL, Dense):
    def forward(self, inputs: Tensor) -> Tensor:
        matrix = self.constrained_weight()
        active = F.linear(inputs, matrix, self.bias).relu()
        return resized(inputs - 2 * F.linear(active, matrix.T), self.outputs, -1)


@CONVOLUTIONS.register("sll")
class SLLConv2d(_SLL, Convolution):
    def convolve(self, images: Tensor) -> Tensor:
        kernel = self.constrained_weight()
        active = F.conv2d(images, kernel, self.bias, padding=self.padding).relu()
        back = F.conv_transpose2d(active, kernel, padding=self.padding)
        return resized(images - 2 * back, self.outputs, -3)
