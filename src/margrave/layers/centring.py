"""The half of batch normalisation that leaves distances alone."""

import torch
from torch import Tensor, nn

from margrave.core import collectives

UPDATE_RATE = 0.1


class BatchCentring(nn.Module):
    """Subtract each channel's mean and add a bias. Evaluation uses a running mean.

    Under torchrun the mean is that of the whole batch, over all processes.
    """

    nonexpansive = True
    running_mean: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))

    def forward(self, inputs: Tensor) -> Tensor:
        mean = self._batch_mean(inputs) if self.training else self.running_mean
        return inputs + (self.bias - mean).view(-1, *[1] * (inputs.ndim - 2))

    def _batch_mean(self, inputs: Tensor) -> Tensor:
        sums = inputs.sum([0, *range(2, inputs.ndim)], dtype=self.running_mean.dtype)
        count = sums.new_full((1,), inputs.numel() // len(sums))
        totals = collectives.total(torch.cat([sums, count]))
        mean = totals[:-1] / totals[-1]
        self.running_mean.lerp_(mean.detach(), UPDATE_RATE)
        return mean
