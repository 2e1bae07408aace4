"""A threat's numbers: nested tuples, which compare and hash, and the tensors made of them."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from margrave.core.errors import InputError


def plain(values: Any, name: str) -> Any:
    """Copy a number or array into floats and nested tuples."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, list | tuple):
        return tuple(plain(value, name) for value in values)
    try:
        return float(values)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, not {values!r}.") from None


def listed(values: Any) -> Any:
    """Return JSON values, in which infinity is text."""
    if isinstance(values, tuple):
        return [listed(value) for value in values]
    return values if values is None or math.isfinite(values) else str(values)


def exact(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def tensor_like(like: Tensor, values: Any, towards: int = 0) -> Tensor:
    """Round to the type of ``like``, on its device: up (1), down (-1) or to the nearest (0)."""
    # A tracer's tensors hold no values, and must not be remembered.
    make = _uploaded.__wrapped__ if torch.compiler.is_compiling() else _uploaded
    return make(values, like.dtype, like.device, towards).clone()


@lru_cache(maxsize=32)
def _uploaded(values: Any, dtype: torch.dtype, device: torch.device, towards: int) -> Tensor:
    """A GPU is sent each only once."""
    rounded = torch.tensor(values, dtype=dtype, device="cpu")
    if towards:
        passed = towards * (rounded.double() - exact(values)) < 0
        back = rounded.nextafter(torch.full_like(rounded, towards * math.inf))
        rounded = back.where(passed, rounded)
    return rounded.to(device)
