"""Input normalisation as a layer, so that radii stay in the units of the raw inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError


class Standardise(nn.Module):
    """Compute ``(x - mean) / std``, with one value for all channels or one for each.

    The channels are axis 1. As a model's first layer, it lets radii count in raw inputs.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: float | Sequence[float] | Tensor, std: float | Sequence[float] | Tensor = 1.0
    ) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            tensor = torch.as_tensor(values, dtype=torch.get_default_dtype())
            self.register_buffer(name, tensor.flatten().clone())
        if not (self.mean.isfinite().all() and self.std.isfinite().all() and (self.std > 0).all()):
            raise InputError(f"mean must be finite and std above 0; got {mean} and {std}.")

    def forward(self, inputs: Tensor) -> Tensor:
        shape = (-1, *[1] * (inputs.ndim - 2))
        return (inputs - self.mean.view(shape)) / self.std.view(shape)
