"""What the 1-Lipschitz dense and convolutional layers share."""

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.caching import cached
from margrave.core.errors import InputError
from margrave.core.precision import full_precision
from margrave.core.registry import Registry

Weights = TypeVar("Weights")

# Each family has one name in both tables, so that one recipe key switches a whole network.
DENSE_LAYERS: Registry[nn.Module] = Registry("layer", "margrave.layers")
CONVOLUTIONS: Registry[nn.Module] = Registry("layer", "margrave.layers")


class Constrained(nn.Module):
    """A layer that derives its map from a free ``weight``.

    With ``depth``, the number of such layers in a stack, the free weight is the identity plus
    ``gain * weight / √depth``, which keeps deep stacks trainable.
    """

    nonexpansive = True
    bias: nn.Parameter | None
    gain: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, bias: bool, depth: int | None) -> None:
        super().__init__()
        if min(inputs, outputs, 1 if depth is None else depth) < 1:
            raise InputError(f"Widths and depth must be 1 or more: {inputs}, {outputs}, {depth}.")
        self.inputs, self.outputs, self.depth = inputs, outputs, depth
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def extra_repr(self) -> str:
        return f"{self.inputs}, {self.outputs}, weight={tuple(self.weight.shape)}"

    def declaration(self) -> tuple[object, ...]:
        """Say what this layer computes from its weights, for a model's identity.

        Stored figures are recognised by it, so it holds the recipe's name and not the class's.
        """
        family = DENSE_LAYERS.name_of(type(self)) or CONVOLUTIONS.name_of(type(self))
        settings = ("inputs", "outputs", "depth", "stride", "padding", "boundary")
        return family, *(getattr(self, name, None) for name in settings)

    def weight_shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    def create_weight(self, *shape: int) -> None:
        """Start near the identity or, where that would drop inputs unseen, at random."""
        noise, fan = torch.randn(shape), max(shape[:2]) * math.prod(shape[2:])
        self.gain = None
        if self.inputs != self.outputs:
            self.weight = nn.Parameter(noise / math.sqrt(fan))
        elif self.depth is None:
            self.weight = nn.Parameter(centred_identity(noise) + noise / fan)
        else:
            self.weight = nn.Parameter(noise / fan)
            self.gain = nn.Parameter(torch.ones(shape[0], *[1] * (len(shape) - 1)))

    def free_weight(self) -> Tensor:
        if self.gain is None or self.depth is None:
            return self.weight
        return centred_identity(self.weight) + self.gain / math.sqrt(self.depth) * self.weight

    def derived(self, key: Hashable, build: Callable[[Tensor], Weights]) -> Weights:
        """Return ``build(free weight)``, cached for the current block.

        In evaluation mode it works in float64, so that what is certified is orthogonal to the
        last digits of its type, however ill-conditioned the free weight has become.
        """

        def precisely() -> Weights:
            least = torch.float32 if self.training else torch.float64
            with full_precision(self.weight.device):
                return build(self.free_weight().to(torch.promote_types(self.weight.dtype, least)))

        return cached((self, key), precisely)

    def constrain(self, free: Tensor) -> Tensor:
        """Map the free weight to the matrix or kernel that the layer applies."""
        raise NotImplementedError

    def constrained_weight(self) -> Tensor:
        return self.derived("weight", lambda free: self.constrain(free).to(self.weight.dtype))


class Dense(Constrained):
    def __init__(
        self, in_features: int, out_features: int, *, bias: bool = True, depth: int | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias, depth)
        self.in_features, self.out_features = in_features, out_features
        self.create_weight(*self.weight_shape())

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.constrained_weight(), self.bias)


class Convolution(Constrained):
    """A convolution that keeps the image size, or divides it by ``stride``, rounding up.

    A stride moves each block of pixels into channels first, which keeps all distances.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        *,
        bias: bool = True,
        depth: int | None = None,
    ) -> None:
        if kernel_size < 1 or kernel_size % 2 == 0 or stride < 1:
            raise InputError(
                f"kernel_size must be odd and stride 1 or more; got {kernel_size} and {stride}."
            )
        super().__init__(in_channels * stride**2, out_channels, bias, depth)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding = stride, kernel_size // 2
        self.create_weight(*self.weight_shape(), kernel_size, kernel_size)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim not in (3, 4) or inputs.shape[-3] != self.in_channels:
            raise InputError(
                f"{type(self).__name__} takes (batch, {self.in_channels}, height, width), "
                f"not {tuple(inputs.shape)}."
            )
        if inputs.ndim == 3:
            return self.forward(inputs[None])[0]
        return self.convolve(blocks_to_channels(inputs, self.stride))

    def convolve(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.constrained_weight(), self.bias, padding=self.padding)

    def biased(self, images: Tensor) -> Tensor:
        return images if self.bias is None else images + self.bias[:, None, None]


def centred_identity(like: Tensor) -> Tensor:
    """Return the identity matrix, or the kernel that has it as its centre tap."""
    identity = torch.eye(*like.shape[:2], dtype=like.dtype, device=like.device)
    return (
        identity if like.ndim == 2 else F.pad(identity[..., None, None], [like.shape[2] // 2] * 4)
    )


def pad_to_multiple(images: Tensor, size: int) -> Tensor:
    below, right = (-side % size for side in images.shape[-2:])
    return F.pad(images, (0, right, 0, below)) if below or right else images


def blocks_to_channels(images: Tensor, size: int) -> Tensor:
    return images if size == 1 else F.pixel_unshuffle(pad_to_multiple(images, size), size)


def resized(inputs: Tensor, width: int, axis: int) -> Tensor:
    """Append zeros to ``axis``, counted from the end, or cut it, so that it has ``width``."""
    extra = width - inputs.shape[axis]
    if extra > 0:
        return F.pad(inputs, [0, 0] * (-1 - axis) + [0, extra])
    return inputs.narrow(axis, 0, width) if extra else inputs
