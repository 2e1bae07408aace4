"""A stand-in for the model that gives the same answers with more useful gradients.

It only steers attacks. Whether an example is broken is always asked of the model itself.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from margrave.core.outputs import Model, logits_of
from margrave.core.tensors import precise

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign"}
FLOOR_DIVISIONS = {"floor_divide", "__floordiv__"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "byte", "short", "int", "long"}
ARITHMETIC = {"div", "true_divide", "__truediv__", "mul", "__mul__", "__rmul__"}
GREATER, LESS = {"gt", "ge", "__gt__", "__ge__"}, {"lt", "le", "__lt__", "__le__"}


def _with_slope_of(value: Tensor, smooth: Tensor) -> Tensor:
    return value.detach().to(smooth.dtype) + (smooth - smooth.detach())


class Watch(TorchFunctionMode):
    """Notes whether a forward pass differentiates."""

    differentiates = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.differentiates |= getattr(func, "__name__", "") in ("grad", "backward")
        return func(*args, **(kwargs or {}))


class StraightThrough(TorchFunctionMode):
    """Differentiates rounding, thresholds and casts to integers as if they were the identity.

    This is the backward-pass approximation of Athalye et al. (2018), found without the user's help.
    """

    def __init__(self) -> None:
        super().__init__()
        # Integer tensors carry no gradient, so each is kept beside the floats that it came from.
        self._sources: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if not (args and isinstance(args[0], Tensor) and isinstance(result, Tensor)):
            return result
        first = args[0]
        if id(first) in self._sources and name in CASTS | ARITHMETIC and result.is_floating_point():
            return func(_with_slope_of(*self._sources[id(first)]), *args[1:], **kwargs)
        if not first.requires_grad:
            return result
        if name in ROUNDINGS:
            return _with_slope_of(result, first)
        if name in FLOOR_DIVISIONS or kwargs.get("rounding_mode"):
            return _with_slope_of(result, first / args[1])
        if name in GREATER | LESS or (name in CASTS and not result.is_floating_point()):
            self._sources[id(result)] = (result, first * (-1 if name in LESS else 1))
        return result


def log_of_outputs(model: Model, inputs: Tensor) -> Tensor:
    """Return logits for probabilities whose making cannot be seen, as in TorchScript."""
    outputs = logits_of(model, inputs)
    return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()


@dataclass(frozen=True)
class Surrogate:
    """The logits that ``read`` gets from the model, times ``gain``."""

    model: nn.Module
    read: Callable[[Model, Tensor], Tensor] = logits_of
    straight_through: bool = False
    gain: float = 1.0

    def __call__(self, points: Tensor) -> Tensor:
        through = self.straight_through and points.requires_grad
        with StraightThrough() if through else nullcontext():
            logits = self.read(self.model, points)
        return precise(logits) * self.gain
