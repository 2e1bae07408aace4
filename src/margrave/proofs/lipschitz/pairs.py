"""Lipschitz bounds of all the differences of two logits, from one backward pass of K rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from margrave.graph.maps import Gather, Scale
from margrave.graph.operators import Affine, Nonlinear
from margrave.graph.rounding import TINY, UNIT, gamma, length, lengths, product, total, up
from margrave.proofs.lipschitz.eclipse import Ellipsoid
from margrave.proofs.lipschitz.linearised import Linearised, Rows
from margrave.proofs.lipschitz.liplt import WINDOW, product_starts, rest_bound

# Beyond this many classes, no table of all their pairs is made.
MOST_CLASSES_TABLED = 2048
MOST_ENTRIES = 4 * 10**7
MOST_OPERATIONS = 3e11
ROUNDED_UP = 1 + 8 * UNIT


def backward_table(
    network: Linearised, bounds: Sequence[float], *, head_only: bool, per_class: bool = False
) -> Tensor:
    """Apply LipLT's sum to each pair's row, or stop at the first cut node for ``head_only``.

    ``per_class`` bounds each logit alone, and adds two such bounds.
    """
    graph = network.graph
    classes, starts = graph.nodes[-1].size, product_starts(graph)
    best = torch.full((classes, classes), math.inf, dtype=torch.float64)
    rests = torch.zeros_like(best)
    cuts, spent = 0, 0.0
    for index, rows in network.backward(graph.last, Rows.identity(classes)):
        node = graph.nodes[index]
        if index in starts:
            table = _distances(rows, per_class)
            if index in graph.cut_nodes:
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


class PairsByRow:
    """Bounds of z_i - z_j for too many classes to table, computed for the classes i asked for.

    Each is ``‖w_i - w_j‖`` for the rows w of the last layer, times the bound of all before it,
    and times ``stretch``.
    """

    def __init__(self, network: Linearised, bounds: Sequence[float], stretch: float) -> None:
        self._classes = network.graph.nodes[-1].size
        self._overall = product(up(math.sqrt(2)), bounds[-1], stretch)
        self._rows: Tensor | None = None
        if head := _last_layer(network):
            start, rows = head
            self._rows, self._error = _centred(rows)
            self._squares = torch.einsum("kh,kh->k", self._rows, self._rows)
            self._factor = product(bounds[start], stretch)

    def __len__(self) -> int:
        return self._classes

    def __getitem__(self, classes: Tensor) -> Tensor:
        """Return ``(len(classes), K)`` bounds. A class's bound against itself is not 0."""
        overall = torch.tensor(self._overall, dtype=torch.float64)
        if self._rows is None:
            return overall.expand(len(classes), self._classes)
        sums = self._squares[classes, None] + self._squares
        gram, terms = self._rows[classes] @ self._rows.T, self._rows.shape[1] + 8
        distances = (_from_gram(sums, gram, 0.0, terms) + self._error) * ROUNDED_UP
        return scaled(distances, self._factor).minimum(overall)

    def shares(self) -> Tensor:
        """Return one number for each class, such that those of two classes add up to a bound."""
        if self._rows is None:
            return torch.full((self._classes,), self._overall / 2, dtype=torch.float64)
        return scaled((lengths(self._rows) + self._error) * ROUNDED_UP, self._factor)


def _last_layer(network: Linearised) -> tuple[int, Rows] | None:
    """Return the input of the last layer with weights, and the matrix from there to the logits."""
    nodes, index = network.graph.nodes, network.graph.last
    while isinstance(op := nodes[index].op, Affine):
        index = nodes[index].inputs[0]
        if isinstance(op.map, Gather | Scale):
            continue
        if nodes[index].size * max(node.size for node in nodes[index:]) > MOST_ENTRIES:
            return None
        for reached, rows in network.forward(index, Rows.identity(nodes[index].size)):
            if reached == network.graph.last:
                return index, Rows(rows.values.T, rows.error)
        return None
    return None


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
    centred, error = _centred(rows)
    return (_gram_distances(centred @ centred.T, 0.0, terms) + error) * ROUNDED_UP


def _centred(rows: Rows) -> tuple[Tensor, float]:
    """Return the rows less their mean, and the error of a difference of two."""
    # A part that all rows share would cancel in the Gram matrix, taking digits with it.
    centred = rows.values - rows.values.mean(0)
    return centred, product(2, total(rows.error, product(2 * UNIT, length(centred)), TINY))


def _gram_distances(gram: Tensor, error: float, terms: int) -> Tensor:
    return _from_gram(gram.diagonal()[:, None] + gram.diagonal(), gram, error, terms)


def _from_gram(sums: Tensor, gram: Tensor, error: float, terms: int) -> Tensor:
    """Bound ‖a - b‖ from the computed ‖a‖² + ‖b‖² and a·b."""
    allowance = 4 * gamma(terms) * (sums.abs() + gram.abs()) + error * ROUNDED_UP
    return ((sums - 2 * gram).clamp(min=0) + allowance).sqrt() * ROUNDED_UP
