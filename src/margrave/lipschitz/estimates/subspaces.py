"""The leading singular directions of a linear map A, tracked by block power iteration.

The gradient of a spectral norm presses on one direction at a time. Training soon makes many
singular values nearly equal; they then take turns, and the noise drowns the rest of the loss.
Sharing the gradient among them removes that noise.
"""

import torch
from torch import Tensor

from margrave.core.tensors import precise

# Shares are those of the Schatten norm of this order: a value 5% below the top gets a fifth.
ORDER = 32


def unit(vectors: Tensor) -> Tensor:
    flat = vectors.reshape(len(vectors), -1)
    lengths = flat.norm(dim=1, keepdim=True)
    return (flat / lengths.where(lengths > 0, 1.0)).view_as(vectors)


def orthonormal(vectors: Tensor) -> Tensor:
    """Make unit vectors orthogonal, each to those before it."""
    if len(vectors) == 1:
        return vectors
    flat = vectors.reshape(len(vectors), -1)
    wide = precise(flat)
    return torch.linalg.qr(wide.T).Q.T.to(vectors.dtype).reshape(vectors.shape)


def leading_norm(images: Tensor) -> Tensor:
    """Return the norm of A on the span of orthonormal vectors, given their images as rows.

    With several rows the value is still the largest singular value, but its gradient is shared.
    """
    if len(images) == 1:
        return images.norm()
    wide = precise(images)
    tiny = torch.finfo(wide.dtype).tiny
    gram = wide @ wide.T
    squares, rotation = torch.linalg.eigh(gram.detach().nan_to_num(0.0, 0.0, 0.0))
    top = squares[-1].clamp(min=tiny)
    shares = (squares / top).clamp(min=0.1) ** (ORDER / 2 - 1)
    blend = (gram * (rotation * shares / shares.sum() @ rotation.T)).sum().clamp(min=tiny).sqrt()
    return (blend / blend.detach() * top.sqrt()).to(images.dtype)
