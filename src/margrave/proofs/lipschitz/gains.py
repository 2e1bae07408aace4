"""What each operator can do to a distance, and what rounding can do to its result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from margrave.graph.convolutions import Convolution
from margrave.graph.frozen import Graph, Node, fingerprint
from margrave.graph.maps import Dense, Fourier, Gather, LinearMap, Scale
from margrave.graph.operators import (
    Add,
    Affine,
    Concat,
    Curve,
    Input,
    Kink,
    MaxMin,
    Operator,
    Pool,
    Softmax,
    Sort,
)
from margrave.graph.rounding import UNIT, gamma, lengths, product, total, up
from margrave.proofs.lipschitz.conv_norm import convolution_norm
from margrave.proofs.lipschitz.matrices import complex_norm, spectral_norm


@dataclass(frozen=True)
class Gain:
    """An operator's Lipschitz bound, and the terms of its rounding error.

    For an input of norm h, evaluation errs by at most ``γ(terms) · (magnitude · h + offset)``.
    """

    norm: float
    terms: int = 0
    magnitude: float = 0.0
    offset: float = 0.0

    def rate(self, unit: float = UNIT) -> float:
        return product(gamma(self.terms, unit), self.magnitude)

    def floor(self, unit: float = UNIT) -> float:
        return product(gamma(self.terms, unit), self.offset)


def map_norm(layer: LinearMap) -> float:
    match layer:
        case Gather():
            return up(math.sqrt(layer.terms))
        case Scale():
            return float(layer.factor.abs().max())
        case Dense():
            return spectral_norm(layer.weight)
        case Convolution():
            return convolution_norm(layer)
        case Fourier():
            norm = complex_norm(*layer.matrices.unbind(3))
            # I - 2QQ* is symmetric, with eigenvalues from 1 - 2‖Q‖² to 1.
            return max(1.0, up(product(2, norm, norm) - 1)) if layer.reflects else norm
    raise NotImplementedError(f"{type(layer).__name__} has no norm")


def _fourier_magnitude(layer: Fourier, norm: float) -> float:
    """Sum, over the chain of real products, one's absolute norm times the others' norms."""
    height, width = layer.window.size
    transforms = 2 * (math.sqrt(width) + math.sqrt(2 * height))
    largest = max(float(lengths(each.double().flatten())) for each in layer.matrices)
    # A complex product is a real one by [[X, -Y], [Y, X]]. The last factors cover second orders.
    if layer.reflects:
        return total(1, product(2, total(norm, 1), total(transforms, 3 * largest), 1.01))
    return product(total(norm * transforms, 1.5 * largest), 1.01)


def _affine_gain(op: Affine, norm: float) -> Gain:
    layer = op.map
    magnitude = _fourier_magnitude(layer, norm) if isinstance(layer, Fourier) else layer.magnitude
    true_norm = total(norm, product(gamma(op.drift), magnitude))
    return Gain(true_norm, layer.terms + op.drift + 4, magnitude, op.bias_size)


def _gain(node: Node) -> Gain:
    op, root = node.op, up(math.sqrt(node.size))
    match op:
        case Input() | Concat() | MaxMin() | Sort():
            return Gain(1.0)
        case Add():
            return Gain(1.0, 1, 1.0)
        case Kink():
            steepest = max(-op.slopes[0], op.slopes[1])
            return Gain(steepest, 2 * bool(op.slope.any()), steepest)
        case Curve():
            # Library functions are taken to be within 16 roundoffs of 1 + |input| + |output|.
            steepest = max(-op.slopes[0], op.slopes[1])
            at_zero = abs(float(op(torch.zeros(1, dtype=torch.float64))))
            return Gain(steepest, 16, total(1, steepest), product(root, total(1, at_zero)))
        case Pool():
            shared = up(math.sqrt(int(torch.bincount(op.windows.flatten())[: op.size].max())))
            return Gain(shared, op.windows.shape[1] + 16 if op.power else 0, shared)
        case Softmax():
            spread = up(math.sqrt(op.width))
            offset = product(root, 1 + math.log(op.width))
            return Gain(op.lipschitz, op.width + 16, total(2, 2 * spread), offset)
    raise NotImplementedError(f"{type(op).__name__} has no gain")


def measure(graph: Graph) -> list[Gain]:
    """Return each node's gain. A weight is charged at every use but measured once."""
    norms: dict[str, float] = {}
    gains = []
    for node in graph.nodes:
        if isinstance(node.op, Affine):
            key = fingerprint(node.op.map)
            if key not in norms:
                norms[key] = map_norm(node.op.map)
            gains.append(_affine_gain(node.op, norms[key]))
        else:
            gains.append(_gain(node))
    return gains


def joined(op: Operator, bounds: Sequence[float]) -> float:
    """Bound the change that reaches an operator, from the changes of its inputs."""
    if len(bounds) == 1:
        return bounds[0]
    return up(math.hypot(*bounds)) if isinstance(op, Concat) else total(*bounds)


def split_slope(op: Operator, gain: Gain) -> tuple[float, float]:
    """Return c and r such that a nonlinear operator is c·x plus an r-Lipschitz rest."""
    if not isinstance(op, Kink | Curve):
        return 0.0, gain.norm
    low, high = op.slopes
    centre = (low + high) / 2
    return centre, up(max(high - centre, centre - low))
