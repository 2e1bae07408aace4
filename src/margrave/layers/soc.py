"""Skew orthogonal layers (Singla and Feizi, ICML 2021): the exponential of a skew map."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.layers.base import (
    CONVOLUTIONS,
    DENSE_LAYERS,
    Constrained,
    Convolution,
    Dense,
    resized,
)

TERMS_IN_TRAINING = 6
TERMS_IN_EVALUATION = 15


def _at_most_unit(skew: Tensor) -> Tensor:
    """Shrink until the weight, as a matrix, has norm at most 1; a k × k kernel then has k."""
    flat = skew.flatten(1)
    gram = flat @ flat.T
    size = gram.detach().trace().clamp(min=1e-12)
    # ‖A‖⁸ is at most the Frobenius norm of (AAᵀ)⁴, where power iteration would fall short.
    fourth = torch.linalg.matrix_power(gram / size, 4)
    return skew / (size.sqrt() * (fourth.square().sum() + 1e-36) ** (1 / 16)).clamp(min=1)


class _SOC(Constrained):
    def weight_shape(self) -> tuple[int, int]:
        width = max(self.inputs, self.outputs)
        return width, width

    def exponential(self, start: Tensor, skew_map: Callable[[Tensor], Tensor]) -> Tensor:
        total = term = start
        for order in range(1, TERMS_IN_TRAINING if self.training else TERMS_IN_EVALUATION):
            term = skew_map(term) / order
            total = total + term
        return total


@DENSE_LAYERS.register("soc")
class SOCLinear(_SOC, Dense):
    def constrain(self, free: Tensor) -> Tensor:
        skew = _at_most_unit((free - free.T) / 2)
        start = torch.eye(len(free), self.inputs, dtype=free.dtype, device=free.device)
        return self.exponential(start, skew.matmul)[: self.outputs]


@CONVOLUTIONS.register("soc")
class SOCConv2d(_SOC, Convolution):
    def constrain(self, free: Tensor) -> Tensor:
        return _at_most_unit((free - free.transpose(0, 1).flip(2, 3)) / 2)

    def convolve(self, images: Tensor) -> Tensor:
        skew = self.constrained_weight()
        total = self.exponential(
            resized(images, len(skew), -3), lambda term: F.conv2d(term, skew, padding=self.padding)
        )
        return self.biased(resized(total, self.outputs, -3))
