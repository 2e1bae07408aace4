"""Fit a pretrained Hugging Face ViT to small images, as the SpecFormer paper does for CIFAR."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from margrave.core.errors import InputError


def with_smaller_patches(network: Any, patch: int, height: int, width: int) -> nn.Module:
    """Return a copy whose patch kernel is summed over cells and whose positions are resized."""
    config, weights = copy.deepcopy(network.config), network.state_dict()
    if config.model_type not in ("vit", "deit"):
        raise InputError(f"patch needs a ViT or DeiT checkpoint, not {config.model_type}.")
    if patch < 1 or config.patch_size % patch or height % patch or width % patch:
        raise InputError(
            f"patch must divide the checkpoint's patch, {config.patch_size}, and the image's "
            f"sides, {height} and {width}; got {patch}."
        )
    kernel, positions = (
        f"{config.model_type}.embeddings.{name}"
        for name in ("patch_embeddings.projection.weight", "position_embeddings")
    )
    weights[kernel] = F.avg_pool2d(weights[kernel], config.patch_size // patch, divisor_override=1)
    side = config.image_size // config.patch_size
    extra, grid = weights[positions][:, : -side * side], weights[positions][:, -side * side :]
    grid = F.interpolate(
        grid.mT.unflatten(2, (side, side)), (height // patch, width // patch), mode="bicubic"
    )
    weights[positions] = torch.cat([extra, grid.flatten(2).mT], 1)
    config.patch_size, config.image_size = patch, (height, width)
    smaller = type(network)(config)
    smaller.load_state_dict(weights)
    return smaller
