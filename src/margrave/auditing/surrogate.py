"""A stand-in for the model that gives the same answers with more useful gradients.

It only steers attacks. Whether an example is broken is always asked of the model itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from margrave.core.judging import logits_of
from margrave.core.tensors import precise

ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign"}
FLOOR_DIVISIONS = {"floor_divide", "__floordiv__"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "byte", "short", "int", "long"}
ARITHMETIC = {"div", "true_divide", "__truediv__", "mul", "__mul__", "__rmul__"}
COMPARISONS = {
    "gt": 1,
    "ge": 1,
    "__gt__": 1,
    "__ge__": 1,
    "lt": -1,
    "le": -1,
    "__lt__": -1,
    "__le__": -1,
}


def _with_slope_of(value: Tensor, smooth: Tensor) -> Tensor:
    return value.detach().to(smooth.dtype) + (smooth - smooth.detach())


class Watch(TorchFunctionMode):
    """Notes the last softmax of a forward pass, and whether the pass differentiates."""

    def __init__(self) -> None:
        super().__init__()
        self.softmax: tuple[Tensor, Tensor] | None = None
        self.differentiates = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "softmax" and args:
            self.softmax = (args[0], result)
        self.differentiates |= name in ("grad", "backward")
        return result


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
        if name in COMPARISONS or (name in CASTS and not result.is_floating_point()):
            self._sources[id(result)] = (result, first * COMPARISONS.get(name, 1))
        return result


@dataclass(frozen=True)
class Surrogate:
    """The model's logits times ``gain``, taken from before a final softmax if it has one."""

    model: nn.Module
    probabilities: bool = False
    straight_through: bool = False
    gain: float = 1.0

    def __call__(self, points: Tensor) -> Tensor:
        if self.straight_through and points.requires_grad:
            with StraightThrough():
                logits = self._logits(points)
        else:
            logits = self._logits(points)
        return precise(logits) * self.gain

    def _logits(self, points: Tensor) -> Tensor:
        if not self.probabilities:
            return logits_of(self.model, points)
        with Watch() as watch:
            outputs = logits_of(self.model, points)
        if watch.softmax is not None and watch.softmax[1] is outputs:
            return watch.softmax[0]
        return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
