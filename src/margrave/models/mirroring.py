"""Weight sharing under which LipLT loses nothing at a ReLU.

Units come in pairs relu(u) and relu(-u), which the next layer adds up to |u|. Every product of
neighbouring weight matrices is then zero, and LipLT equals the product of the free matrices' norms.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from margrave.core.errors import InputError


class Mirror(nn.Module):
    """Map a free V to [V, V] along the ``inputs`` and then to [V; -V] along the ``outputs``."""

    def __init__(self, *, inputs: bool, outputs: bool) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs

    def forward(self, free: Tensor) -> Tensor:
        free = torch.cat([free, free], 1) if self.inputs else free
        return torch.cat([free, -free]) if self.outputs else free

    def right_inverse(self, weight: Tensor) -> Tensor:
        weight = weight.chunk(2, 1)[0] if self.inputs else weight
        return (weight.chunk(2)[0] if self.outputs else weight).clone()


def mirror(chain: nn.Module) -> nn.Module:
    """Pair the hidden units of a ReLU chain in place, and start its free weights orthogonal."""
    layers = [each for each in chain.children() if isinstance(each, nn.Conv2d | nn.Linear)]
    if odd := [len(layer.weight) for layer in layers[:-1] if len(layer.weight) % 2]:
        raise InputError(f"mirrored=True needs even channels and widths, not {odd[0]}.")
    for layer in layers:
        inputs, outputs = layer is not layers[0], layer is not layers[-1]
        register_parametrization(layer, "weight", Mirror(inputs=inputs, outputs=outputs))
        register_parametrization(layer, "bias", Mirror(inputs=False, outputs=outputs))
        for free in layer.parameters():
            (nn.init.orthogonal_ if free.ndim > 1 else nn.init.zeros_)(free)
    return chain
