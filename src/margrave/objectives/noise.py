"""The noisy copies on which a model trains for smoothing."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from margrave.core.tensors import precise
from margrave.threats.threat import Threat


@dataclass(frozen=True)
class Noise:
    """A batch as it was without noise, and the ``(copies, batch, ...)`` values added to it."""

    inputs: Tensor
    labels: Tensor
    threat: Threat
    values: Tensor

    def added_to(self, inputs: Tensor) -> Tensor:
        """Return one batch: every input's first copy, then every input's second, and so on."""
        return (inputs + self.values).flatten(0, 1).to(inputs.dtype)


def gaussian(
    inputs: Tensor, threat: Threat, sigma: float, copies: int, generator: Generator
) -> Tensor:
    """Draw ``(copies, batch, ...)`` noise whose deviation is ``sigma`` in the threat's units."""
    wide = precise(inputs)
    normal = torch.empty(copies, *inputs.shape).normal_(std=sigma, generator=generator).to(wide)
    return normal if threat.scale is None else normal * threat.units(wide)
