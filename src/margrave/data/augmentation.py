"""Random changes to training images, a batch at a time with a separate draw for each image."""

import math
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Generator, Tensor
from torch.nn import functional as F

from margrave.core.errors import InputError
from margrave.core.extras import require
from margrave.core.settings import Share, Strict
from margrave.core.tensors import per_example

# Uniform numbers per image. The caller draws them for the whole batch, so that an image is
# changed alike however the batch is divided between processes.
DRAWS = 8


class Augmentation(Strict):
    """The table ``[data.augment]``: random changes to training images, each with its own draw."""

    flip: bool = False
    """Mirror half of the images."""
    crop: NonNegativeInt = 0
    """Pad each side with this many pixels, and crop at random."""
    rotate: NonNegativeFloat = 0.0
    """Rotate by at most this many degrees."""
    shift: Share = 0.0
    """Shift by at most this share of a side."""
    zoom: NonNegativeFloat = 0.0
    """Magnify by at most 1 plus this."""
    padding: Literal["zeros", "reflect"] | None = None
    """What fills the border that a crop, rotation or shift uncovers. By default it is black, a
    large change in l2 that a Lipschitz network must learn to ignore. ``reflect`` spares it that."""
    rand_augment: Share = 0.0
    """The share of images that get RandAugment. It needs the ``augment`` extra."""
    noise: NonNegativeFloat = 0.0
    """The standard deviation of added Gaussian noise."""
    mixup: NonNegativeFloat = 0.0
    """The α of mixup, which blends two images and their labels."""
    cutmix: NonNegativeFloat = 0.0
    """The α of cutmix, which pastes part of one image into another."""
    mix_share: Share = 0.3
    """The share of batches that get mixup or cutmix. Attacks, margins and annealing then use the
    label with the larger weight."""

    def check(self, input_shape: tuple[int, ...]) -> None:
        for key in ("flip", "crop", "rotate", "shift", "zoom", "rand_augment", "cutmix"):
            if getattr(self, key) and len(input_shape) != 3:
                raise InputError(f"augment.{key} needs images, not inputs of shape {input_shape}.")
        if self.crop and self.padding == "reflect" and self.crop >= min(input_shape[1:]):
            raise InputError(
                f"augment.crop={self.crop} is more than an image of shape {input_shape} can "
                'reflect. Use a smaller one, or augment.padding="zeros".'
            )
        if self.rand_augment:
            require("kornia", "augment")

    def change(self, inputs: Tensor, draws: Tensor) -> Tensor:
        flips, down, right, chosen, *warps = draws.to(inputs.device).T
        if self.flip:
            inputs = torch.where(per_example(flips < 0.5, inputs), inputs.flip(-1), inputs)
        if self.crop:
            inputs = self._cropped(inputs, down, right)
        if self.rotate or self.shift or self.zoom:
            inputs = self._warped(inputs, *warps)
        if self.rand_augment:
            inputs = _rand_augmented(inputs, chosen < self.rand_augment)
        return inputs + self.noise * torch.randn_like(inputs) if self.noise else inputs

    def _cropped(self, images: Tensor, down: Tensor, right: Tensor) -> Tensor:
        height, width = images.shape[2:]
        mode = "reflect" if self.padding == "reflect" else "constant"
        windows = F.pad(images, [self.crop] * 4, mode).unfold(2, height, 1).unfold(3, width, 1)
        top, left = ((draw * (2 * self.crop + 1)).long() for draw in (down, right))
        return windows[torch.arange(len(images), device=images.device), :, top, left]

    def _warped(self, images: Tensor, turn: Tensor, x: Tensor, y: Tensor, zoom: Tensor) -> Tensor:
        angle = (2 * turn - 1) * math.radians(self.rotate)
        view = 1 / (1 + zoom * self.zoom)
        cos, sin, aspect = view * angle.cos(), view * angle.sin(), images.shape[2] / images.shape[3]
        # The image spans 2 units, and a zoomed view may sit anywhere inside it.
        x, y = ((2 * draw - 1) * (2 * self.shift + 1 - view) for draw in (x, y))
        maps = torch.stack([cos, -sin * aspect, x, sin / aspect, cos, y], 1).view(-1, 2, 3)
        grid = F.affine_grid(maps.to(images.dtype), list(images.shape), align_corners=False)
        mode = "reflection" if self.padding == "reflect" else "zeros"
        return F.grid_sample(images, grid, padding_mode=mode, align_corners=False)

    def mix(
        self, inputs: Tensor, labels: Tensor, classes: int, generator: Generator
    ) -> tuple[Tensor, Tensor | None]:
        """Blend each input with another; return the class shares too. Its own label dominates."""
        kinds = [kind for kind in ("mixup", "cutmix") if getattr(self, kind)]
        if not kinds:
            return inputs, None
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        if random.random() >= self.mix_share:
            return inputs, None
        kind = kinds[random.integers(len(kinds))]
        other = 0.5 - abs(0.5 - random.beta(getattr(self, kind), getattr(self, kind)))
        if kind == "mixup":
            mixed = inputs.lerp(inputs.flip(0), other)
        else:
            sides = np.array(inputs.shape[2:])
            height, width = cut = (sides * math.sqrt(other)).astype(int)
            top, left = random.integers(sides - cut + 1)
            patch = (..., slice(top, top + height), slice(left, left + width))
            mixed, other = inputs.clone(), float(cut.prod() / sides.prod())
            mixed[patch] = inputs.flip(0)[patch]
        targets = F.one_hot(labels, classes).to(inputs.dtype)
        return mixed, targets.lerp(targets.flip(0), other)


def _rand_augmented(images: Tensor, chosen: Tensor) -> Tensor:
    policy = require("kornia.augmentation.auto", "augment").RandAugment(n=2, m=9)
    images = images.clone()
    with torch.no_grad():
        # Kornia draws one pair of operations per call, so small groups keep a batch varied.
        for group in chosen.nonzero()[:, 0].split(16):
            if len(group):
                colour = images[group].expand(-1, 3, -1, -1)
                changed = policy(colour)
                images[group] = changed if images.shape[1] == 3 else changed.mean(1, keepdim=True)
    return images
