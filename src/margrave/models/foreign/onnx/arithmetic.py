"""ONNX operators that work entry by entry or multiply matrices."""

import operator as python
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import OPERATORS, Flag, Operand, expect, operator


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor) -> Tensor:
        return function(x)

    return run


def _binary(function: Callable[[Any, Any], Tensor]) -> Callable[..., Tensor]:
    def run(a: Operand, b: Operand, broadcast: Flag = 1) -> Tensor:
        return function(a, b)

    return run


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(*operands: Tensor) -> Tensor:
        return reduce(function, operands)

    return run


def _divide(a: Any, b: Any) -> Tensor:
    whole = not (a if isinstance(a, Tensor) else b).is_floating_point()
    return torch.div(a, b, rounding_mode="trunc") if whole else a / b


_NAMED_AS_IN_TORCH = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg
    Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _NAMED_AS_IN_TORCH.split()},
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_BINARY = {
    "Add": python.add,
    "And": python.and_,
    "Div": _divide,
    "Equal": python.eq,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Mul": python.mul,
    "Or": python.or_,
    "Sub": python.sub,
    "Xor": python.xor,
}
OPERATORS |= {name: _unary(function) for name, function in _UNARY.items()}
OPERATORS |= {name: _binary(function) for name, function in _BINARY.items()}
OPERATORS |= {
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Sum": _variadic(torch.add),
}


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands) / len(operands)


@operator("Pow")
def power(base: Tensor, exponent: Operand, broadcast: Flag = 1) -> Tensor:
    result = base**exponent
    return result if result.dtype == base.dtype else result.to(base.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, fmod: Flag = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("IsInf")
def is_infinite(x: Tensor, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Clip")
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        x = x if min is None else x.clamp(min=min)
        return x if max is None else x.clamp(max=max)
    return x if min is None and max is None else x.clamp(min, max)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@operator("Shrink")
def shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    if bias == lambd:
        return F.softshrink(x, lambd)
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    if opset < 7:  # The slopes were not yet broadcast from the last axis.
        expect("the number of slopes before opset 7", slope.numel(), 1)
    sides = [1] * (x.ndim - slope.ndim) + list(slope.shape)
    if x.ndim > 1 and slope.numel() == sides[1]:
        return F.prelu(x, slope.flatten())
    return torch.relu(x) - slope * torch.relu(-x)


@operator("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("Selu")
def selu(x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("Swish")
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    if alpha == 0:
        return x / 2
    return F.silu(x) if alpha == 1 else F.silu(x * alpha) / alpha


@operator("Gelu")
def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: float = 0.5,
    training_mode: bool = False,
    seed: int = 0,
    is_test: Flag = 0,
    *,
    opset: int,
) -> Tensor:
    expect("training_mode", bool(training_mode), False)
    if opset < 7:
        expect("is_test", is_test, 1)
    return x


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    broadcast: Flag = 1,
) -> Tensor:
    a, weight = a.transpose(-1, -2) if transA and a.ndim > 1 else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c)
    expect("type", a.dtype, torch.float16, torch.float32, torch.float64)
    product = F.linear(a, weight) * alpha
    return product if c is None or beta == 0 else product + c * beta


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation, *operands)
    return result if result.is_floating_point() else result.to(operands[0].dtype)
