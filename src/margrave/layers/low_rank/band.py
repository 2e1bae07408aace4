"""The band that holds a matrix's singular values, after Savostianova et al. (2023)."""

import math
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from margrave.core.errors import InputError

Centre = Literal["rms", "mean"] | PositiveFloat


def clip_to_band(values: Tensor, tolerance: float, centre: Centre = "rms") -> Tensor:
    """Clip singular values to ``s ± τ s / (2 + τ)``, whose ends have the ratio ``1 + τ``."""
    if isinstance(centre, str):
        s = float(values.mean() if centre == "mean" else values.norm() / math.sqrt(len(values)))
    else:
        s = centre
    if s == 0:
        raise InputError("a zero matrix has no band")
    half_width = tolerance * s / (2 + tolerance)
    return values.clamp(s - half_width, s + half_width)


def project_to_band(matrix: Tensor, tolerance: float, centre: Centre = "rms") -> Tensor:
    """Return the nearest matrix whose singular values lie in the band."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left * clip_to_band(values, tolerance, centre) @ right
