"""Arithmetic on upper bounds. Every result is rounded away from the claim that it supports."""

import math

import torch
from torch import Tensor

UNIT = 2.0**-53
# More than underflow can take from a float64 sum of squares, after the root.
TINY = 1e-150


def gamma(roundings: float, unit: float = UNIT) -> float:
    """Bound the relative error of that many roundings in a row."""
    share = roundings * unit
    return share / (1 - share) * (1 + 8 * UNIT) if share < 0.5 else math.inf


def up(value: float) -> float:
    """Cover a few roundings of a value that is not negative. NaN proves nothing."""
    if math.isnan(value):
        return math.inf
    return math.nextafter(value * (1 + 8 * UNIT), math.inf) if value else 0.0


def product(*factors: float) -> float:
    if 0 in factors:
        return 0.0
    result = 1.0
    for factor in factors:
        result = up(result * factor) or math.ulp(0.0)
    return result


def total(*terms: float) -> float:
    return up(sum(terms) * (1 + len(terms) * UNIT))


def lengths(rows: Tensor) -> Tensor:
    """Bound the Euclidean norms along the last axis of a float64 tensor."""
    return torch.linalg.vector_norm(rows, dim=-1) * (1 + gamma(rows.shape[-1] + 4)) + TINY


def length(values: Tensor) -> float:
    """Bound the Euclidean norm of all the entries."""
    return up(float(lengths(values.double().flatten()))) if values.any() else 0.0
