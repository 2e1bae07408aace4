"""Layers whose norm is free, so that the loss must pay for it."""

from torch import Tensor
from torch.nn import functional as F

from margrave.layers.base import CONVOLUTIONS, DENSE_LAYERS, Constrained, Convolution, Dense


class _Free(Constrained):
    nonexpansive = False
    affine_map = True

    def constrain(self, free: Tensor) -> Tensor:
        return free


@CONVOLUTIONS.register("liresnet")
class LiResConv2d(_Free, Convolution):
    """The linear residual block of LiResNet (Hu et al., NeurIPS 2023).

    The skip connection is merged into the kernel, whose norm is far below 1 + ‖branch‖.
    """


@DENSE_LAYERS.register("liresnet")
class LiResLinear(_Free, Dense):
    pass


class NormalisedLinear(_Free, Dense):
    """A classifier head whose rows have unit length (Singla et al., ICLR 2022)."""

    def constrain(self, free: Tensor) -> Tensor:
        return F.normalize(free, dim=1)
