"""The facts of element-wise operators. Slopes and curvatures are rounded outwards."""

import math
from collections.abc import Callable

from margrave.graph.operators import Curve, Kink
from margrave.graph.rounding import up
from margrave.graph.signals import Refusal, constant

FIXED_CURVES = {
    "tanh": Curve("tanh", (0.0, 1.0), 0.77),
    "sigmoid": Curve("sigmoid", (0.0, 0.25), 0.0963),
    "log_sigmoid": Curve("logsigmoid", (0.0, 1.0), 0.25),
    "softsign": Curve("softsign", (0.0, 1.0), 2.0, (0.0,)),
    "tanhshrink": Curve("tanhshrink", (0.0, 1.0), 0.77),
    "silu": Curve("silu", (-0.09984, 1.09984), 0.5, turns=(-1.2784645,)),
    "mish": Curve("mish", (-0.11253, 1.0885), 0.65, turns=(-1.1924312,)),
    "selu": Curve("selu", (0.0, 1.7581), 1.7581, (0.0,)),
    "relu6": Curve("relu6", (0.0, 1.0), 0.0, (0.0, 6.0)),
    "hardswish": Curve("hardswish", (-0.5, 1.5), 0.33334, (-3.0, 3.0), turns=(-1.5,)),
    "hardsigmoid": Curve("hardsigmoid", (0.0, 0.16667), 0.0, (-3.0, 3.0)),
    "sin": Curve("sin", (-1.0, 1.0), 1.0),
    "cos": Curve("cos", (-1.0, 1.0), 1.0),
}


def leaky_relu(negative_slope: float = 0.01) -> Kink:
    return Kink(constant(negative_slope).double())


def rrelu(
    lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: object = None
) -> Kink:
    if training:
        raise Refusal("draws its slopes at random in evaluation mode")
    return leaky_relu((lower + upper) / 2)


def gelu(approximate: str = "none") -> Curve:
    dip, turn = (0.12891, -0.7517915) if approximate == "none" else (0.129, -0.7524614)
    return Curve("gelu", (-dip, 1 + dip), 0.8, (), (("approximate", approximate),), turns=(turn,))


def elu(alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Curve:
    """Only ATen's form has a ``scale``. It multiplies the result, and is not part of the curve."""
    alpha = float(constant(alpha))
    if input_scale != 1:
        raise Refusal("elu has settings without a rule; use no input scale")
    slopes, turns = (min(0.0, alpha), max(1.0, alpha)), (0.0,) if alpha < 0 else ()
    return Curve("elu", slopes, abs(alpha), (0.0,), (("alpha", alpha),), turns=turns)


def celu(alpha: float = 1.0) -> Curve:
    alpha = float(constant(alpha))
    if alpha <= 0:
        raise Refusal("celu has settings without a rule; use alpha > 0")
    return Curve("celu", (0.0, 1.0), up(1 / alpha), (0.0,), (("alpha", alpha),))


def softplus(beta: float = 1.0, threshold: float = 20.0) -> Curve:
    beta, threshold = float(constant(beta)), min(threshold, 100)
    if not beta:
        raise Refusal("softplus divides by its beta, which is 0")
    options, jump = (("beta", beta), ("threshold", threshold)), up(math.exp(-threshold) / abs(beta))
    return Curve("softplus", (0.0, 1.0), up(abs(beta) / 4), (), options, jump)


def softshrink(lambd: float = 0.5) -> Curve:
    width = float(constant(lambd))
    return Curve("softshrink", (0.0, 1.0), 0.0, (-width, width), (("lambd", width),))


def clamp(**limits: float) -> Curve:
    return Curve("clamp", (0.0, 1.0), 0.0, tuple(limits.values()), tuple(limits.items()))


def fixed(op: Kink | Curve) -> Callable[[], Kink | Curve]:
    """Describe an operator that has no settings."""
    return lambda: op


BY_NAME: dict[str, Callable[..., Kink | Curve]] = {
    **{name: fixed(curve) for name, curve in FIXED_CURVES.items()},
    **{each.__name__: each for each in (leaky_relu, rrelu, gelu, elu, celu, softplus, softshrink)},
    **dict.fromkeys(("abs", "absolute"), lambda: leaky_relu(-1.0)),
    "relu": lambda: leaky_relu(0.0),
}
