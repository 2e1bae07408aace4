"""The band that holds a matrix's singular values, after Savostianova et al. (2023)."""

import math
from typing import Literal

import torch
from torch import Tensor

from margrave.core.errors import InputError

Centre = Literal["rms", "mean"] | float


def check_band(tolerance: float, centre: Centre = "rms") -> None:
    if not 0 <= tolerance < math.inf:
        raise InputError(
            f"tolerance must be finite and 0 or more, not {tolerance}. It is τ in cond(S) ≤ 1 + τ."
        )
    if not (centre in ("rms", "mean") if isinstance(centre, str) else 0 < centre < math.inf):
        raise InputError(f'centre must be "rms", "mean" or a number above 0, not {centre!r}.')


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
