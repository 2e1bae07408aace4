"""Operators that reach us in pieces which, one by one, have no bound."""

import math
from typing import Any

from torch import fx

from margrave.graph.elementwise import FIXED_CURVES, softshrink
from margrave.graph.nodes import name_of
from margrave.graph.rules.gates import Idiom, Numbers, gated, logistic

AVERAGES = (
    "sum",
    "mean",
    *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3)),
)


def _operands(node: Any, name: str, count: int) -> tuple[Any, ...]:
    """Return the arguments of a plain call of ``name``, or that many Nones."""
    plain = name_of(node) == name and len(node.args) == count and not node.kwargs
    return node.args if plain else (None,) * count


def recognise(node: fx.Node, numbers: Numbers) -> Idiom | None:
    found = _activation(node) or _softshrink(node) or _norm_pool(node) or _softmax(node)
    return found or gated(node, numbers) or logistic(node, numbers)


def _softmax(node: fx.Node) -> Idiom | None:
    for outer, inner in (("log", "softmax"), ("exp", "log_softmax")):
        (scores,) = _operands(node, outer, 1)
        if name_of(scores).lstrip("_") == inner:
            source = scores.args[0]
            if source.meta["val"].dtype == scores.meta["val"].dtype:
                return Idiom(source, softmax=scores)
    return None


def _activation(node: fx.Node) -> Idiom | None:
    x, denominator = _operands(node, "div", 2)
    size, one = _operands(denominator, "add", 2)
    if x is not None and one == 1 and _operands(size, "abs", 1) == (x,):
        return Idiom(x, FIXED_CURVES["softsign"])
    x, squashed = _operands(node, "sub", 2)
    if x is not None and _operands(squashed, "tanh", 1) == (x,):
        return Idiom(x, FIXED_CURVES["tanhshrink"])
    (x,) = _operands(_operands(node, "log", 1)[0], "sigmoid", 1)
    # In two steps it underflows to -inf, which only the model's output can take.
    if x is not None and all(user.op == "output" for user in node.users):
        return Idiom(x, FIXED_CURVES["log_sigmoid"])
    factors = _operands(node, "mul", 2)
    for x, gate in (factors, factors[::-1]):
        if x is not None and _operands(gate, "sigmoid", 1) == (x,):
            return Idiom(x, FIXED_CURVES["silu"])
    return None


def _softshrink(node: fx.Node) -> Idiom | None:
    """Match ``where(abs(x) > λ, x - sign(x) * λ, x * 0)``."""
    outside, shrunk, zero = _operands(node, "where", 3)
    size, width = _operands(outside, "gt", 2)
    x, step = _operands(shrunk, "sub", 2)
    sign, same_width = _operands(step, "mul", 2)
    if not (isinstance(width, float) and width == same_width and 0 <= width < math.inf):
        return None
    same_source = _operands(size, "abs", 1) == _operands(sign, "sign", 1) == (x,)
    return (
        Idiom(x, softshrink(width)) if same_source and _operands(zero, "mul", 2) == (x, 0) else None
    )


def _power(node: Any) -> tuple[Any, Any]:
    """Return the base and the exponent, if the node is a power."""
    left, right = _operands(node, "mul", 2)
    if left is not None and left is right:
        return left, 2
    for name, exponent in (("sqrt", 0.5), ("square", 2)):
        if name_of(node) == name:
            return node.args[0], exponent
    base, exponent = _operands(node, "pow", 2)
    return (base, exponent) if isinstance(exponent, int | float) else (None, None)


def _norm_pool(node: fx.Node) -> Idiom | None:
    inner, root = _power(node)
    scaled, factor = _operands(inner, "mul", 2)
    if isinstance(factor, int | float) and factor > 0:
        inner = scaled
    else:
        factor = 1.0
    # LPPool writes its average a as sign(a) * relu(abs(a)).
    sign, size = _operands(inner, "mul", 2)
    (signed,) = _operands(sign, "sign", 1)
    if signed is not None and _operands(_operands(size, "relu", 1)[0], "abs", 1) == (signed,):
        inner = signed
    if name_of(inner) not in AVERAGES:
        return None
    source, power = _power(inner.args[0])
    if power is None or not (power == 1 or (power > 0 and power % 2 == 0)) or root != 1 / power:
        return None
    return Idiom(source, average=inner, power=int(power), factor=factor)
