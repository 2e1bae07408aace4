"""The leading singular directions of a linear map A, tracked by block power iteration.

The gradient of a spectral norm presses on one direction at a time. Training soon makes many
singular values nearly equal; they then take turns, and the noise drowns the rest of the loss.
Sharing the gradient among them removes that noise.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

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


def leading_norms(blocks: list[Tensor]) -> list[Tensor]:
    """Return each map's norm on the span of orthonormal vectors, given their images as rows.

    With several rows the value is still the largest singular value, but its gradient is shared.
    """
    grams = [precise(images) @ precise(images).T for images in blocks if len(images) > 1]
    shared = iter(_with_shared_gradients(grams) if grams else ())
    return [next(shared).to(each.dtype) if len(each) > 1 else each.norm() for each in blocks]


def _with_shared_gradients(grams: list[Tensor]) -> Tensor:
    # All in one batch, because a GPU makes the host wait at every decomposition.
    side, tiny = max(map(len, grams)), torch.finfo(grams[0].dtype).tiny
    gram = torch.stack([F.pad(each, [0, side - len(each)] * 2) for each in grams])
    squares, rotation = torch.linalg.eigh(gram.detach().nan_to_num(0.0, 0.0, 0.0))
    top = squares[:, -1].clamp(min=tiny)
    shares = (squares / top[:, None]).clamp(min=0.1) ** (ORDER / 2 - 1)
    weights = rotation * (shares / shares.sum(1, keepdim=True))[:, None] @ rotation.mT
    blend = (gram * weights).sum((1, 2)).clamp(min=tiny).sqrt()
    return blend / blend.detach() * top.sqrt()
