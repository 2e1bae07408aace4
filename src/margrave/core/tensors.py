"""Small operations on tensors that several packages need."""

from collections.abc import Sequence

import torch
from torch import Tensor


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per example so that it broadcasts over the batch ``like``."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def precise(tensor: Tensor) -> Tensor:
    """Return the tensor in float32 or better."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def exact(tensor: Tensor) -> Tensor:
    """Return the tensor's values in float64 on the CPU."""
    return tensor.detach().to("cpu", torch.float64)


def singular_values(matrices: Tensor) -> Tensor:
    """Return each matrix's, largest first, as ``exact`` values. They are no verified bounds.

    The Gram matrix is far quicker than an SVD, and resolves condition numbers up to 1e7.
    """
    wide = exact(matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT)
    return torch.linalg.eigvalsh(wide @ wide.mT).clamp(min=0).sqrt().flip(-1)


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return the entries in order, for a hash."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def per_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    """Spell out a kernel size, stride or the like, which PyTorch lets one number stand for."""
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * axes if len(values) == 1 else values
