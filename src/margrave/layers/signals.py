"""Layers for signals ``(batch, channels, length)``. Both are 1-Lipschitz."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.capturing import is_captured
from margrave.layers.base import DENSE_LAYERS


class PatchConv1d(nn.Module):
    """Apply one orthogonal dense layer to each disjoint stretch of ``size`` samples."""

    nonexpansive = True

    def __init__(self, in_channels: int, out_channels: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.dense: Any = DENSE_LAYERS["cholesky"](in_channels * size, out_channels)

    def declaration(self) -> tuple[object, ...]:
        """As ``Constrained.declaration``."""
        return "patch in time", self.size, self.dense.declaration()

    def forward(self, inputs: Tensor) -> Tensor:
        kernel = self.dense.constrained_weight().unflatten(1, (-1, self.size))
        return F.conv1d(_padded(inputs, self.size), kernel, self.dense.bias, self.size)


class L2Pool1d(nn.Module):
    """Replace each disjoint stretch of ``size`` samples by its l2 norm."""

    nonexpansive = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def declaration(self) -> tuple[object, ...]:
        """As ``Constrained.declaration``."""
        return "l2 pool in time", self.size

    def forward(self, inputs: Tensor) -> Tensor:
        signals = _padded(inputs, self.size)
        if is_captured():
            return F.lp_pool1d(signals, 2, self.size)
        # lp_pool1d has a NaN gradient on a stretch of zeros; a norm does not.
        return torch.linalg.vector_norm(signals.unflatten(2, (-1, self.size)), dim=-1)


def _padded(signals: Tensor, size: int) -> Tensor:
    spare = -signals.shape[-1] % size
    return F.pad(signals, (0, spare)) if spare else signals
