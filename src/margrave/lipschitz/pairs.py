"""Lipschitz bounds of all the differences of two logits, from one backward pass of K rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from margrave.graph.operators import Nonlinear
from margrave.graph.rounding import TINY, UNIT, gamma, length, product, total
from margrave.lipschitz.eclipse import Ellipsoid
from margrave.lipschitz.linearised import Linearised, Rows
from margrave.lipschitz.liplt import WINDOW, anchors, rest_bound

MOST_ENTRIES = 4 * 10**7
MOST_OPERATIONS = 3e11
ROUNDED_UP = 1 + 8 * UNIT


def backward_table(
    network: Linearised, bounds: Sequence[float], *, head_only: bool, per_class: bool = False
) -> Tensor:
    """Apply LipLT's sum to each pair's row, or stop at the first waist for ``head_only``.

    ``per_class`` bounds each logit alone, and adds two such bounds.
    """
    graph = network.graph
    classes, starts = graph.nodes[-1].size, anchors(graph)
    best = torch.full((classes, classes), math.inf, dtype=torch.float64)
    rests = torch.zeros_like(best)
    cuts, spent = 0, 0.0
    for index, rows in network.pull(graph.last, Rows.identity(classes)):
        node = graph.nodes[index]
        if index in starts:
            table = _distances(rows, per_class)
            if index in graph.waists:
                best = torch.fmin(best, (rests + scaled(table, bounds[index])) * ROUNDED_UP)
                cuts += 1
            if isinstance(node.op, Nonlinear):
                rests = (rests + scaled(table, rest_bound(network, bounds, index))) * ROUNDED_UP
            spent += 2.0 * classes**2 * node.size
        widest = max((graph.nodes[source].size for source in node.inputs), default=0)
        too_costly = cuts and (classes * widest > MOST_ENTRIES or spent > MOST_OPERATIONS)
        if too_costly or cuts >= (1 if head_only else WINDOW):
            return best
    # The pass ended, so the rests are all there is, unless it reached the input.
    return best if index == 0 else torch.fmin(best, rests)


def ellipsoid_table(ellipsoid: Ellipsoid, bounds: Sequence[float]) -> Tensor:
    assert ellipsoid.shape is not None
    factor = product(ellipsoid.scale, bounds[ellipsoid.start])
    return scaled(_gram_distances(ellipsoid.shape, 2 * ellipsoid.error, 8), factor)


def scaled(table: Tensor, factor: float) -> Tensor:
    """Multiply upper bounds, rounding up."""
    if not factor:
        return torch.zeros_like(table)
    return (table * factor * ROUNDED_UP + math.ulp(0.0)).nan_to_num(math.inf, math.inf)


def _distances(rows: Rows, per_class: bool) -> Tensor:
    terms = rows.values.shape[1] + 8
    if per_class:
        sizes = rows.values.norm(dim=1) * (1 + gamma(terms)) + TINY + rows.error
        return (sizes[:, None] + sizes) * ROUNDED_UP
    # A part that all rows share would cancel in the Gram matrix, taking digits with it.
    centred = rows.values - rows.values.mean(0)
    error = product(2, total(rows.error, product(2 * UNIT, length(centred)), TINY))
    return (_gram_distances(centred @ centred.T, 0.0, terms) + error) * ROUNDED_UP


def _gram_distances(gram: Tensor, error: float, terms: int) -> Tensor:
    sums = gram.diagonal()[:, None] + gram.diagonal()
    allowance = 4 * gamma(terms) * (sums.abs() + gram.abs()) + error * ROUNDED_UP
    return ((sums - 2 * gram).clamp(min=0) + allowance).sqrt() * ROUNDED_UP
