"""Activations written out as ``x * gate(x)``: GELU, SiLU, QuickGELU, Mish and Hardswish.

A file's constants are rounded, as √2 is to 1.41421354, and a rounded constant is another
function. So none is taken for the exact one. The product is shown to equal
``outer * curve(inner * x)`` with the model's own numbers, which are combined as fractions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import zip_longest
from typing import Any

from torch import fx

from margrave.graph.elementwise import FIXED_CURVES, gelu
from margrave.graph.nodes import name_of, named_arguments
from margrave.graph.operators import Curve

# Gives the value of an argument that is one fixed number, and None for any other.
Numbers = Callable[[Any], float | None]
# The coefficients of 1, x, x² and so on.
Polynomial = list[Fraction]

# Constants far from 1, or long chains of them, would round or overflow unlike the curve itself.
LARGEST_CONSTANT = 1e4
DEEPEST = 6
# The slopes and curvature of `written_gelu` hold this close to its usual constants.
GELU_TOLERANCE = 1e-3
GELU_LINEAR = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
LIMITS = {"relu": (0, None), "relu6": (0, 6)}
CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh")


@dataclass(frozen=True)
class Idiom:
    """A node that equals ``factor * curve(inner * source)``, within ``drift`` roundings of each.

    With ``average`` it is ``(factor * average(source ** power)) ** (1 / power)`` instead, and
    with ``softmax`` it is that node with its logarithm taken or undone.
    """

    source: fx.Node
    curve: Curve | None = None
    average: fx.Node | None = None
    softmax: fx.Node | None = None
    power: int = 1
    factor: float = 1.0
    inner: float = 1.0
    drift: int = 0


def _scaled(x: fx.Node, curve: Curve, inner: Fraction | float, outer: Fraction | float) -> Idiom:
    """Return ``outer * curve(inner * x)``, with a drift unless float64 holds both exactly."""
    exact = all(isinstance(n, Fraction) and Fraction(float(n)) == n for n in (inner, outer))
    return Idiom(x, curve, factor=float(outer), inner=float(inner), drift=0 if exact else 8)


def logistic(node: fx.Node, numbers: Numbers) -> Idiom | None:
    """Match ``1 / (1 + exp(-x))``."""
    reader, name = _Reader(numbers), name_of(node)
    is_quotient = name == "div" and not node.kwargs and numbers(node.args[0]) == 1
    if name != "reciprocal" and not is_quotient:
        return None
    scale, shift, power = reader.affine(node.args[-1])
    if name_of(power) != "exp" or shift != scale:
        return None
    a, _, x = reader.affine(power.args[0], shifts=False)
    return _scaled(x, FIXED_CURVES["sigmoid"], -a, 1 / scale) if _same_kind(x, node) else None


def gated(node: fx.Node, numbers: Numbers) -> Idiom | None:
    if name_of(node) not in ("mul", "div") or len(node.args) != 2 or node.kwargs:
        return None
    reader = _Reader(numbers)
    for left, right in (node.args, node.args[::-1])[: 2 if name_of(node) == "mul" else 1]:
        factor, _, x = reader.affine(left, shifts=False)
        scale, shift, gate = reader.affine(right)
        if not (isinstance(x, fx.Node) and name_of(gate) and _same_kind(x, node)):
            continue
        match = reader.quotient if name_of(node) == "div" else reader.product
        if found := match(x, gate, shift / scale):
            curve, inner, outer = found
            scale = 1 / scale if name_of(node) == "div" else scale
            return _scaled(x, curve, inner, outer * factor * scale)
    return None


def _same_kind(source: fx.Node, result: fx.Node) -> bool:
    """A constant of one entry could have added axes, or changed the type."""
    ours, theirs = source.meta.get("val"), result.meta["val"]
    return getattr(ours, "dtype", None) == theirs.dtype and ours.ndim == theirs.ndim  # type: ignore[union-attr]


Match = tuple[Curve, Fraction | float, Fraction | float] | None


@dataclass(frozen=True)
class _Reader:
    numbers: Numbers

    def number(self, argument: Any) -> Fraction | None:
        value = self.numbers(argument)
        usable = value is not None and 1 / LARGEST_CONSTANT <= abs(value) <= LARGEST_CONSTANT
        return Fraction(value) if usable and value is not None else None

    def affine(self, node: Any, *, shifts: bool = True) -> tuple[Fraction, Fraction, Any]:
        """Return a, b and the node c for which ``node`` is a·c + b, through one sum at most."""
        scale, shift = Fraction(1), Fraction(0)
        for _ in range(DEEPEST):
            name = name_of(node)
            if name == "neg":
                scale, node = -scale, node.args[0]
                continue
            if name not in ("mul", "div", "add") or len(node.args) != 2 or node.kwargs:
                break
            core, value = node.args[0], self.number(node.args[1])
            if value is None and name != "div":
                core, value = node.args[1], self.number(node.args[0])
            if value is None or (name == "add" and (shift or not shifts)):
                break
            if name == "add":
                shift = scale * value
            else:
                scale *= value if name == "mul" else 1 / value
            node = core
        return scale, shift, node

    def polynomial(self, node: Any, x: fx.Node, depth: int = DEEPEST) -> Polynomial:
        """Return ``node`` as a polynomial in ``x`` of degree 3 at most, or [] if it is none."""
        if node is x:
            return [Fraction(0), Fraction(1)]
        if value := self.number(node):
            return [value]
        name = name_of(node)
        if not depth or name not in ("neg", "add", "mul", "div", "pow") or node.kwargs:
            return []
        parts = [self.polynomial(each, x, depth - 1) for each in node.args]
        if not all(parts) or len(parts) != (1 if name == "neg" else 2):
            return []
        left, right = parts[0], parts[-1]
        if name == "neg":
            return _times(left, [Fraction(-1)])
        if name == "add":
            pairs = list(zip_longest(left, right, fillvalue=Fraction(0)))
            # Terms that cancel would leave their rounding behind.
            return [] if any(a * b < 0 for a, b in pairs) else [a + b for a, b in pairs]
        if name == "div":
            return _times(left, [1 / right[0]]) if len(right) == 1 else []
        if name == "pow":
            square = _times(left, left)
            return square if right == [2] else _times(square, left) if right == [3] else []
        return _times(left, right)

    def slope(self, node: Any, x: fx.Node) -> Fraction | None:
        """Return a, if ``node`` is a·x."""
        terms = self.polynomial(node, x)
        return terms[1] if len(terms) == 2 and not terms[0] else None

    def quotient(self, x: fx.Node, gate: fx.Node, shift: Fraction) -> Match:
        """Match ``x / (gate + shift)``."""
        if name_of(gate) == "exp" and shift == 1 and (a := self.slope(gate.args[0], x)):
            return FIXED_CURVES["silu"], -a, -1 / a
        return None

    def product(self, x: fx.Node, gate: fx.Node, shift: Fraction) -> Match:
        """Match ``x * (gate + shift)``."""
        name, argument = name_of(gate), gate.args[0] if gate.args else None
        if name in LIMITS or name in CLAMPS:
            return self._hardswish(x, gate, shift)
        if name == "tanh":
            return self._mish(x, argument) if shift == 0 else self._gelu(x, argument, shift)
        if name not in ("sigmoid", "hardsigmoid", "erf") or not (a := self.slope(argument, x)):
            return None
        if name == "erf":
            return (gelu("none"), a * 2**0.5, 2**0.5 / a) if shift == 1 else None
        curve = FIXED_CURVES["silu" if name == "sigmoid" else "hardswish"]
        return (curve, a, 1 / a) if shift == 0 else None

    def _gelu(self, x: fx.Node, argument: Any, shift: Fraction) -> Match:
        terms = self.polynomial(argument, x)
        if shift != 1 or len(terms) != 4 or terms[0] or terms[2] or terms[1] <= 0:
            return None
        # The source may lie before a scaling of the activation's input. This undoes that.
        a = Fraction(float(terms[1] / Fraction(GELU_LINEAR)))
        linear, cubic = float(terms[1] / a), float(terms[3] / a**3)
        if abs(cubic / GELU_CUBIC - 1) > GELU_TOLERANCE:
            return None
        options = (("linear", linear), ("cubic", cubic))
        return Curve("written_gelu", (-0.1291, 1.1291), 0.8, (), options), a, 2 / a

    def _mish(self, x: fx.Node, softplus: Any) -> Match:
        name = name_of(softplus)
        if name == "softplus":
            given = named_arguments(softplus.target, softplus.args, softplus.kwargs)
            # Behind the tanh, its jump at 20 is below 1e-24: far less than one rounding.
            argument = given["self"] if given["beta"] == 1 and given["threshold"] >= 20 else None
        elif name in ("log", "log1p"):
            scale, shift, power = self.affine(softplus.args[0])
            plain = (scale, shift, name_of(power)) == (1, int(name == "log"), "exp")
            argument = power.args[0] if plain else None
        else:
            return None
        a = self.slope(argument, x)
        return (FIXED_CURVES["mish"], a, 1 / a) if a else None

    def _hardswish(self, x: fx.Node, gate: Any, shift: Fraction) -> Match:
        """Match ``x * clamp(a·x + b, 0, 2b)``, which is ``2b²/3a · hardswish(3a/b · x)``."""
        lows: list[Fraction] = []
        highs: list[Fraction] = []
        while gate is not x and (name_of(gate) in LIMITS or name_of(gate) in CLAMPS):
            given = named_arguments(gate.target, gate.args, gate.kwargs)
            ends = [given.get(key, given.get(f"{key}_val")) for key in ("min", "max")]
            for end, found in zip(LIMITS.get(name_of(gate), ends), (lows, highs), strict=True):
                if end is not None:
                    value = Fraction(0) if self.numbers(end) == 0 else self.number(end)
                    if value is None:
                        return None
                    found.append(value)
            gate = given["self"]
        terms = self.polynomial(gate, x)
        if not (lows and highs and len(terms) == 2 and shift == -max(lows)):
            return None
        a, b = terms[1], terms[0] + shift
        if not (a and b > 0 and min(highs) + shift == 2 * b and abs(shift) <= 2 * b):
            return None
        return FIXED_CURVES["hardswish"], 3 * a / b, 2 * b * b / (3 * a)


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    if not (left and right) or len(left) + len(right) > 5:
        return []
    terms = [Fraction(0)] * (len(left) + len(right) - 1)
    for i, a in enumerate(left):
        for j, b in enumerate(right):
            terms[i + j] += a * b
    return terms
