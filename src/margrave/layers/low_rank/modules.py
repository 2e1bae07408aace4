"""Dense and convolutional layers with the weight ``W = U S Vᵀ``."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d

# What S is: a full matrix (CondLR), a vector (SVD pruning), or absent (unconstrained).
Form = Literal["usv", "diagonal", "uv"]

_CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class LowRank(nn.Module):
    """Stands in for ``layer``, with U of shape (out, rank) and V of shape (in · kernel, rank)."""

    affine_map = True

    def __init__(self, layer: nn.Linear | Convolution, rank: int, form: Form) -> None:
        super().__init__()
        self.rank, self.form, self.weight_shape = rank, form, tuple(layer.weight.shape)
        rows, columns = layer.weight.flatten(1).shape

        def factor(*shape: int) -> nn.Parameter:
            return nn.Parameter(layer.weight.new_zeros(shape), layer.weight.requires_grad)

        self.U = factor(rows, rank)
        self.S = None if form == "uv" else factor(*[rank] * (2 if form == "usv" else 1))
        self.V = factor(columns, rank)
        self.bias = layer.bias
        self.training = layer.training

    @torch.no_grad()
    def assign(self, left: Tensor, values: Tensor, right: Tensor) -> None:
        """Set the weight to ``left · diag(values) · rightᵀ``."""
        if self.S is None:
            left, right = left * values.sqrt(), right * values.sqrt()
        else:
            self.S.copy_(values.diag() if self.form == "usv" else values)
        self.U.copy_(left)
        self.V.copy_(right)

    def outer(self) -> Tensor:
        """Return U S."""
        if self.S is None:
            return self.U
        return self.U @ self.S if self.form == "usv" else self.U * self.S

    def live_factors(self) -> tuple[Tensor, Tensor]:
        """Return U S and V without the directions that pruning has removed."""
        if self.S is not None and self.form == "diagonal" and self.S.any():
            return self.outer()[:, self.S != 0], self.V[:, self.S != 0]
        return self.outer(), self.V

    @property
    def weight(self) -> Tensor:
        """The full weight, for code that reads it. The layer itself never forms it."""
        return (self.outer() @ self.V.T).reshape(self.weight_shape)

    @torch.no_grad()
    def frozen(self) -> nn.Sequential:
        """Return the same map as two ``torch.nn`` layers, Vᵀ and then U S."""
        outer, inner = self.live_factors()
        pair = self._plain_pair(inner.shape[1])
        pair[0].weight = nn.Parameter(inner.T.contiguous().view(pair[0].weight.shape).clone())
        pair[1].weight = nn.Parameter(self._as_weight(outer).clone())
        pair[1].bias = None if self.bias is None else nn.Parameter(self.bias.clone())
        return nn.Sequential(*pair).train(self.training).requires_grad_(self.U.requires_grad)

    def _as_weight(self, outer: Tensor) -> Tensor:
        return outer

    def _plain_pair(self, rank: int) -> tuple[nn.Linear, nn.Linear] | tuple[Convolution, ...]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"weight={self.weight_shape}, rank={self.rank}, form={self.form!r}"


class LowRankLinear(LowRank):
    def __init__(self, layer: nn.Linear, rank: int, form: Form) -> None:
        super().__init__(layer, rank, form)
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = F.linear(inputs, self.V.T)
        if self.S is not None:
            hidden = F.linear(hidden, self.S) if self.form == "usv" else hidden * self.S
        return F.linear(hidden, self.U, self.bias)

    def _plain_pair(self, rank: int) -> tuple[nn.Linear, nn.Linear]:
        return (
            nn.Linear(self.in_features, rank, bias=False, device="meta"),
            nn.Linear(rank, self.out_features, bias=False, device="meta"),
        )


class LowRankConv(LowRank):
    """The filters Vᵀ with the original geometry, then the pointwise convolution U S."""

    def __init__(self, layer: Convolution, rank: int, form: Form) -> None:
        super().__init__(layer, rank, form)
        self.in_channels, self.out_channels = layer.in_channels, layer.out_channels
        self.kernel_size = layer.kernel_size
        self.stride, self.dilation = layer.stride, layer.dilation
        self.padding, self.padding_mode = layer.padding, layer.padding_mode
        self._margins = layer._reversed_padding_repeated_twice
        self._plain: Callable[..., Convolution] = type(layer)
        strides = layer.weight.stride()
        self._channels_last = len(strides) == 4 and strides[1::2] == (1, self.in_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        axes, padding = len(self.kernel_size), self.padding
        if self.padding_mode != "zeros":
            inputs, padding = F.pad(inputs, self._margins, self.padding_mode), (0,) * axes
        filters = self.V.T.reshape(self.rank, *self.weight_shape[1:])
        hidden = _CONVOLVE[axes](inputs, filters, None, self.stride, padding, self.dilation)
        return _CONVOLVE[axes](hidden, self._as_weight(self.outer()), self.bias)

    def _as_weight(self, outer: Tensor) -> Tensor:
        """Shape U S as a kernel whose outputs have the memory format that the original's had."""
        if self._channels_last:
            return outer[:, :, None, None].to(memory_format=torch.channels_last, copy=True)
        return outer.reshape(*outer.shape, *[1] * len(self.kernel_size))

    def _plain_pair(self, rank: int) -> tuple[Convolution, ...]:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation)
        filters = self._plain(
            self.in_channels,
            rank,
            *geometry,
            bias=False,
            padding_mode=self.padding_mode,
            device="meta",
        )
        return filters, self._plain(rank, self.out_channels, 1, bias=False, device="meta")
