"""Blocks whose parts, charged one by one, would cost far more than the whole."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from fractions import Fraction
from itertools import combinations, zip_longest

import torch
from torch import Tensor

from margrave.graph.convolutions import Convolution
from margrave.graph.frozen import Graph
from margrave.graph.maps import Dense, Gather, LinearMap, Scale
from margrave.graph.operators import Add, Affine, Concat, Curve, Kink
from margrave.graph.rounding import gamma, product, total, up
from margrave.proofs.lipschitz.gains import Gain, joined, map_norm
from margrave.proofs.lipschitz.liplt import Shortcut


def find_shortcuts(graph: Graph, gains: list[Gain]) -> list[Shortcut]:
    return [*_gradient_steps(graph, gains), *_skew_series(graph, gains), *_slices(graph, gains)]


def _uniform_factor(op: object) -> float | None:
    if isinstance(op, Affine) and isinstance(op.map, Scale) and not op.map.factor.ndim:
        return float(op.map.factor)
    return None


def _gradient_steps(graph: Graph, gains: list[Gain]) -> Iterator[Shortcut]:
    """Find ``x + k · G σ(W x + b)`` with G close to -Wᵀ times a diagonal, as in SLL and CPL."""
    nodes = graph.nodes
    for index, node in enumerate(nodes):
        for start, branch in (node.inputs, node.inputs[::-1]) if isinstance(node.op, Add) else ():
            factor, drift = 1.0, 16
            path: list[int] = []
            while branch > start and len(nodes[branch].inputs) == 1:
                op = nodes[branch].op
                drift += op.drift + 1 if isinstance(op, Affine) else 0
                if (uniform := _uniform_factor(op)) is not None and len(path) < 2:
                    factor *= uniform
                else:
                    path.append(branch)
                branch = nodes[branch].inputs[0]
            if branch != start or len(path) != 3 or not 1e-100 < abs(factor) < 1e100:
                continue
            outer, activation, inner = (nodes[each].op for each in path)
            if not (isinstance(outer, Affine) and isinstance(inner, Affine)):
                continue
            if isinstance(activation, Kink | Curve) and activation.slopes[0] >= 0:
                gain = _step_gain(
                    outer.map, inner.map, factor, activation.slopes[1], gains[path[2]].norm, drift
                )
                yield Shortcut(start, index, gain)


def _step_gain(
    outer: LinearMap, inner: LinearMap, factor: float, slope: float, inner_norm: float, drift: int
) -> float:
    """With k·Gᵀ = R - DW, the Jacobian is I - WᵀD½ Σ D½W + Rᵀ Σ W, for slopes Σ in [0, β]."""
    if isinstance(outer, Dense) and isinstance(inner, Dense):
        mirrored, rows = replace(outer, weight=outer.weight.mT), 2
    elif isinstance(outer, Convolution) and isinstance(inner, Convolution) and not inner.transposed:
        mirrored, rows = replace(outer, transposed=not outer.transposed), 1  # type: ignore[assignment]
    else:
        return math.inf
    if not _same_geometry(mirrored, inner):
        return math.inf
    w, g = inner.weight.double(), mirrored.weight.double() * factor
    axes = tuple(range(rows, w.ndim))
    fitted = -(g * w).sum(axes, keepdim=True) / w.square().sum(axes, keepdim=True)
    root = fitted.nan_to_num(0.0, 0.0, 0.0).clamp(min=0).sqrt()
    halved, stepped, given = (replace(inner, weight=each) for each in (root * w, root**2 * w, g))
    rest = product(replace(inner, weight=g + stepped.weight).magnitude, inner_norm)
    if not rest < 1:
        return math.inf
    rounding = product(gamma(drift), total(given.magnitude, stepped.magnitude), inner.magnitude)
    norm = total(map_norm(halved), product(gamma(4), halved.magnitude))
    symmetric = max(1.0, up(product(slope, norm, norm) - 1))
    return total(symmetric, product(slope, total(rest, rounding)))


def _same_geometry(first: Dense | Convolution, second: Dense | Convolution) -> bool:
    names = [field.name for field in fields(first) if field.name != "weight"]
    same = all(getattr(first, name) == getattr(second, name) for name in names)
    return same and first.weight.shape == second.weight.shape


def _is_skew(layer: Convolution) -> bool:
    centred = all(2 * p + 1 == k for p, k in zip(layer.padding, layer.spans, strict=True))
    plain = set(layer.stride) == {1} and layer.groups == 1 and not any(layer.wrap)
    mirrored = layer.weight.transpose(0, 1).flip(tuple(range(2, layer.weight.ndim)))
    return centred and plain and torch.equal(layer.weight, -mirrored)


def _skew_series(graph: Graph, gains: list[Gain]) -> Iterator[Shortcut]:
    """Find polynomials in one skew convolution J, as in SOC. J's eigenvalues are imaginary."""
    for first, node in enumerate(graph.nodes):
        skew = node.op.map if isinstance(node.op, Affine) else None
        if not isinstance(skew, Convolution) or not _is_skew(skew):
            continue
        start, radius = node.inputs[0], gains[first].norm
        if len(graph.readers[start]) < 2 or not radius < 1e3:
            continue
        # Each node's exact coefficients, and the same with no cancellation, for the rounding.
        series = {start: ([Fraction(1)], 1.0)}
        drift = 0
        for index in range(start + 1, len(graph.nodes)):
            op, inputs = graph.nodes[index].op, graph.nodes[index].inputs
            if not all(each in series for each in inputs):
                continue
            terms, size = series[inputs[0]]
            layer = op.map if isinstance(op, Affine) else None
            if isinstance(op, Add):
                others, other_size = series[inputs[1]]
                pairs = zip_longest(terms, others, fillvalue=Fraction(0))
                series[index] = [a + b for a, b in pairs], total(size, other_size)
                if index in graph.cut_nodes:
                    gain = _on_imaginary_axis(series[index][0], radius)
                    slack = product(gamma(drift), series[index][1])
                    yield Shortcut(start, index, total(gain, slack), linear=True)
            elif isinstance(op, Affine) and (factor := _uniform_factor(op)) is not None:
                series[index] = (
                    [each * Fraction(factor) for each in terms],
                    product(size, abs(factor)),
                )
                drift += op.drift
            elif isinstance(layer, Convolution) and _same_geometry(layer, skew):
                assert isinstance(op, Affine)
                if torch.equal(layer.weight, skew.weight):
                    reach = max(radius, layer.magnitude) if op.drift else radius
                    series[index] = [Fraction(0), *terms], product(size, reach)
                    drift += op.drift


def _on_imaginary_axis(terms: list[Fraction], radius: float, pieces: int = 256) -> float:
    """Bound |p(it)| for |t| ≤ radius. Its square is a polynomial in t², formed exactly."""
    squared = [Fraction(0)] * len(terms)
    for j, a in enumerate(terms):
        for k, b in enumerate(terms):
            if (j + k) % 2 == 0:
                squared[(j + k) // 2] += a * b * (-1 if (j - k) % 4 else 1)
    if max(map(abs, squared)) > 1e100 or any(0 < abs(each) < 1e-200 for each in squared):
        return math.inf
    edges = torch.linspace(0, product(radius, radius), pieces + 1, dtype=torch.float64)
    powers = edges[:, None] ** torch.arange(len(squared))
    values = powers * torch.tensor([float(each) for each in squared], dtype=torch.float64)
    highest = torch.maximum(values[:-1], values[1:]).sum(1).max()
    rounding = gamma(len(terms) + 32) * values.abs().sum(1).max()
    return up(math.sqrt(max(float(highest + rounding), 0.0)))


def _slices(graph: Graph, gains: list[Gain]) -> Iterator[Shortcut]:
    """Find branches that see disjoint entries of one node, and so share its change."""
    parts: dict[int, tuple[int, Tensor, float]] = {}
    for index, node in enumerate(graph.nodes[1:], 1):
        layer, source = node.op.map if isinstance(node.op, Affine) else None, node.inputs[0]
        if isinstance(layer, Gather) and len(graph.readers[source]) > 1 and not layer.copies.all():
            parts[index] = source, layer.copies > 0, gains[index].norm
            continue
        given = [parts[each] for each in node.inputs if each in parts]
        if len(given) < len(node.inputs) or len({root for root, _, _ in given}) > 1:
            continue
        roots, masks, bounds = zip(*given, strict=True)
        gain = product(gains[index].norm, joined(node.op, bounds))
        if len(masks) > 1 and not any((a & b).any() for a, b in combinations(masks, 2)):
            gain = max(bounds) if isinstance(node.op, Concat) else up(math.hypot(*bounds))
            yield Shortcut(roots[0], index, gain)
        parts[index] = roots[0], torch.stack(masks).any(0), gain
