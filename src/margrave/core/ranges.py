"""The range of a model's output for any input, by interval arithmetic on one forward pass.

It tells what an output means, such as a probability. No proof rests on it.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Hand-written probabilities often add or take a little, to keep clear of log(0).
LEEWAY = 0.01


class Range(NamedTuple):
    """All entries lie in ``[low, high]``. ``log`` marks the logarithms of probabilities."""

    low: float = -math.inf
    high: float = math.inf
    log: bool = False

    @property
    def is_probability(self) -> bool:
        return -LEEWAY <= self.low < 0.5 < self.high <= 1 + LEEWAY


ANY = Range()
_FIXED = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax", "safe_softmax"), Range(0, 1)),
    **dict.fromkeys(("log_sigmoid_forward", "log_softmax"), Range(-math.inf, 0, log=True)),
    **dict.fromkeys(("tanh", "erf", "sin", "cos", "sign"), Range(-1, 1)),
    **dict.fromkeys(("softplus", "linalg_vector_norm", "norm", "var", "std"), Range(0)),
    "erfc": Range(0, 2),
    "atan": Range(-math.pi / 2, math.pi / 2),
}
_RISING = ("exp", "log", "log1p", "sqrt", "relu", "round", "floor", "ceil")
# Each entry of their result lies between the entries of their float operands.
_KEEPING = """
    to_copy unsafe_view clone cat stack where index index_select gather flip repeat mean amax amin
    max min median sort topk nan_to_num avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d
    max_pool2d_with_indices
"""


class Ranges(TorchDispatchMode):
    """Follows whatever depends on ``inputs``. ``types`` are the float types that it passes.

    Ranges are kept by storage, so views and in-place writes need no rules.
    """

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self._known = {_storage(inputs): ANY}
        self.types = {inputs.dtype}

    def of(self, tensor: Tensor) -> Range | None:
        """Return None for a tensor that does not come from the input by PyTorch operations."""
        return self._known.get(_storage(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if func.is_view or not any(map(self.of, tensors)):
            return func(*args, **kwargs)
        found = self._range(func.overloadpacket.__name__.strip("_"), args, kwargs)
        result = func(*args, **kwargs)
        for each in tree_leaves(result):
            if not isinstance(each, Tensor):
                continue
            ours = Range(0, 1) if each.dtype is torch.bool else found
            is_part = each.layout is torch.strided and each.nbytes < each.untyped_storage().nbytes()
            if is_part and (before := self.of(each)):
                ours = _hull([before, ours])
            self._known[_storage(each)] = ours
            if each.is_floating_point():
                self.types.add(each.dtype)
        return result

    def _operand(self, value: Any) -> Range:
        if isinstance(value, int | float):
            return Range(value, value)
        if not isinstance(value, Tensor) or value.is_complex() or not value.numel():
            return ANY
        return self.of(value) or Range(float(value.min()), float(value.max()))

    def _range(self, name: str, args: Any, kwargs: Any) -> Range:
        if name in _FIXED:
            return _FIXED[name]
        if name in _KEEPING.split():
            data = args[1:] if name == "where" else tree_leaves(args[0])
            return _hull(map(self._operand, data))
        if name == "copy":
            return self._operand(args[1])
        if name in _RISING:
            x = self._operand(args[0])
            ends = torch.tensor(x[:2], dtype=torch.float64)
            low, high = getattr(torch, name)(ends).tolist()
            low = (0.0 if name == "sqrt" else -math.inf) if math.isnan(low) else low
            return Range(low, high, log=name == "log" and x.is_probability)
        if name in ("clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"):
            return self._limited(name, args)
        if name == "sum":
            axes = (args[1] if len(args) > 1 else None) or range(args[0].ndim)
            count = math.prod(args[0].shape[axis] for axis in axes)
            return _product(self._operand(args[0]), Range(count, count))
        if name == "mul" and args[0] is args[1]:
            return _power(self._operand(args[0]), Range(2, 2))
        if name not in _ARITHMETIC or kwargs or (name == "rsub" and args[2:] not in ((), (1,))):
            return ANY
        return _ARITHMETIC[name](*map(self._operand, args[:2]))

    def _limited(self, name: str, args: Any) -> Range:
        x, limits = self._operand(args[0]), list(args[1:])
        if name in ("clamp_max", "minimum"):
            limits = [None, *limits]
        defaults: list[Any] = [-1, 1] if name == "hardtanh" else [None, None]
        floor, ceiling = limits + defaults[len(limits) :]
        for limit, pick in ((floor, max), (ceiling, min)):
            if limit is not None:
                ends = self._operand(limit)
                x = x._replace(low=pick(x.low, ends.low), high=pick(x.high, ends.high))
        return x


def _storage(tensor: Tensor) -> Any:
    dense = tensor.layout is torch.strided
    return StorageWeakRef(tensor.untyped_storage()) if dense else None


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs, logs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), all(logs))


def _sum(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high)


def _negative(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    return Range(min(corners), max(corners))


def _reciprocal(a: Range) -> Range:
    if a.low >= 0 and a.high > 0:
        return Range(1 / a.high, 1 / a.low if a.low else math.inf)
    return Range(1 / a.high, 1 / a.low) if a.high < 0 else ANY


def _size(a: Range) -> Range:
    return Range(max(0.0, a.low, -a.high), max(-a.low, a.high))


def _power(base: Range, exponent: Range) -> Range:
    if base.low < 0 and not (exponent.low == exponent.high and exponent.low % 2 == 0):
        return ANY
    return Range(0, 1 if _size(base).high <= 1 and exponent.low > 0 else math.inf)


_ARITHMETIC: dict[str, Callable[..., Range]] = {
    "add": _sum,
    "sub": lambda a, b: _sum(a, _negative(b)),
    "rsub": lambda a, b: _sum(b, _negative(a)),
    "neg": _negative,
    "mul": _product,
    "div": lambda a, b: _product(a, _reciprocal(b)),
    "reciprocal": _reciprocal,
    "abs": _size,
    "pow": _power,
}
