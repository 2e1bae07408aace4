"""ECLipsE-Fast (Xu and Sivaranjani, arXiv 2404.04375) on stretches of narrow layers.

The changes that can reach a layer lie in an ellipsoid {P½ξ: ‖ξ‖ ≤ 1}. A linear map W makes that
S = W P Wᵀ, and an activation with slopes in [0, 1] then makes it (s/2)(I - S/2s)⁻¹, s = ‖S‖.
Every computed matrix is raised by a multiple of I that covers its rounding.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.operators import Curve, Kink, Nonlinear
from margrave.graph.rounding import gamma, length, product, total, up
from margrave.proofs.lipschitz.linearised import Linearised, Rows
from margrave.proofs.lipschitz.liplt import Shortcut
from margrave.proofs.lipschitz.matrices import top_eigenvalue

WIDEST = 1024
MOST_ENTRIES = 3 * 10**7


@dataclass(frozen=True)
class Ellipsoid:
    """Holds a node's changes per unit change of ``start``: ``scale² (shape + error · I)``."""

    start: int
    shape: Tensor | None
    scale: float = 1.0
    error: float = 0.0


def dense_stretches(network: Linearised) -> tuple[list[Shortcut], Ellipsoid | None]:
    """Return bounds from the start of each stretch, and the output's ellipsoid if it has one."""
    graph = network.graph
    nodes = graph.nodes
    bends = [i for i, node in enumerate(nodes) if isinstance(node.op, Nonlinear)]
    shortcuts: list[Shortcut] = []
    carried = None
    for start, bend in zip([0, *bends], [*bends, None], strict=True):
        end = graph.last if bend is None else nodes[bend].inputs[0]
        op = None if bend is None else nodes[bend].op
        monotone = isinstance(op, Kink | Curve) and op.slopes[0] >= 0 and bend in graph.cut_nodes
        size, widest = nodes[end].size, max((n.size for n in nodes[start : end + 1]), default=0)
        usable = start in graph.cut_nodes and end > start and end in graph.cut_nodes
        stage = None
        if usable and (monotone or carried) and size <= WIDEST and size * widest <= MOST_ENTRIES:
            stage = network.between(start, end)
        image = stage and _through(stage, carried or Ellipsoid(start, None))
        carried = None
        if image and image.shape is not None:
            top = total(top_eigenvalue(image.shape[None]), image.error)
            shortcuts.append(Shortcut(image.start, end, product(image.scale, up(math.sqrt(top)))))
            if bend is None:
                return shortcuts, image
            if monotone and isinstance(op, Kink | Curve):
                carried = _activated(image, top, op.slopes[1])
    return shortcuts, None


def _through(stage: Rows, before: Ellipsoid) -> Ellipsoid | None:
    weight, size = stage.values, length(stage.values)
    if not 1e-100 < size < 1e100:
        return None
    shape = (weight if before.shape is None else weight @ before.shape) @ weight.T
    shape = (shape + shape.T) / 2
    spread = 1.0 if before.shape is None else length(before.shape)
    rounding = product(gamma(2 * weight.shape[1] + 4), spread, size, size)
    moved = product(spread, stage.error, total(size, size, stage.error))
    raised = product(before.error, *[total(size, stage.error)] * 2)
    return Ellipsoid(before.start, shape, before.scale, total(rounding, moved, raised))


def _activated(image: Ellipsoid, top: float, slope: float) -> Ellipsoid | None:
    assert image.shape is not None
    n = len(image.shape)
    identity = torch.eye(n, dtype=torch.float64)
    # Its eigenvalues are at least 1/2, and it is lowered by more than its own rounding.
    lowered = total(image.error / (2 * top), gamma(8) * math.sqrt(n))
    if not lowered < 0.01:
        return None
    matrix = identity * (1 - lowered) - image.shape / (2 * top)
    inverse = torch.linalg.inv(matrix)
    inverse = (inverse + inverse.T) / 2
    rounding = product(gamma(n + 2), length(matrix), length(inverse))
    residual = total(length(identity - matrix @ inverse), rounding)
    scale = product(image.scale, up(math.sqrt(top / 2)), slope)
    return Ellipsoid(image.start, inverse, scale, product(2.1, residual))
