"""Multiply out one example's stable neurons, leaving a small problem in the unstable ones.

Its variables are u = (ξ, y): the part of the input's change that matters, and the change of each
unstable p = ReLU(z).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.rounding import TINY, gamma, lengths
from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.walk import rows_at_input

MOST_ENTRIES = 3 * 10**7


@dataclass(frozen=True)
class Problem:
    """``p = y + p0`` and ``p - z = gaps @ u + q0 ± errors``, scaled so that ‖ξ‖, |y| ≤ 1."""

    target: Tensor
    gaps: Tensor
    p0: Tensor
    q0: Tensor
    errors: Tensor
    depth: int


def reduced(network: RelaxedNetwork, row: Tensor, most: int) -> tuple[Problem, float, float] | None:
    """Write the target and the unstable z in terms of u. Return the target's unit and error too."""
    nodes, relus = network.graph.nodes, network.relus
    places = {i: relu.unstable[0].nonzero()[:, 0] for i, relu in relus.items()}
    k = sum(map(len, places.values()))
    fits = 0 < k <= min(most, MOST_ENTRIES // max(node.size for node in nodes))
    if not fits or len(relus) < len(network.relaxations):
        return None
    # Row 0 is the target. The neurons join as the pass meets them, so it carries few rows at first.
    errors, on_y, parts, count = row.new_zeros(k + 1), row.new_zeros(k + 1, k), [], 1

    def rule(index: int, rows: Tensor) -> list[Tensor]:
        nonlocal count
        if index not in relus:
            earlier, offset = network.backward(index, rows[None])
            errors[: len(rows)] -= offset[0]
            return [each[0] for each in earlier]
        relu, chosen, slack = relus[index], places[index], network.slack[index]
        slope, stable = relu.slope.expand(relu.centre.shape[1]), ~relu.unstable[0]
        active, on_relu = relu.default_alphas[0] * stable, relu.rotated(rows) * (1 - slope)
        stray = (active * relu.centre[0] - relu.centre[0].relu()) * stable
        errors[: len(rows)] += lengths(rows) * slack + 2 * on_relu.abs() @ stray.abs()
        fresh, count = slice(count, count + len(chosen)), count + len(chosen)
        on_y[: len(rows), fresh.start - 1 : count - 1] = on_relu[:, chosen]
        errors[fresh] += slack
        grown = rows.new_zeros(count, len(slope))
        grown[: len(rows)] = relu.rotated(rows) * slope + on_relu * active
        grown[fresh].scatter_(1, chosen[:, None], 1.0)
        parts.append(torch.stack([relu.centre[0], (-relu.low[0]).maximum(relu.high[0])])[:, chosen])
        return [relu.rotated(grown)]

    def join(one: Tensor, other: Tensor) -> Tensor:
        longer, shorter = sorted((one, other), key=len, reverse=True)
        return torch.cat([longer[: len(shorter)] + shorter, longer[len(shorter) :]])

    on_input = rows_at_input(network.graph, network.graph.last, row[None], rule, join)
    assert on_input is not None  # Every operator here has linear bounds.
    centre, width = torch.cat(parts, 1)
    on_input, on_y = on_input * network.domain.reach[0], on_y * width
    unit = lengths(on_input[0]) + lengths(on_y[0]) + TINY
    units = torch.cat([unit[None], width])[:, None]
    on_input, on_y, errors = on_input / units, on_y / units, errors / units[:, 0]
    # A factor of the Gram matrix, raised by more than its rounding, spans a larger ellipsoid.
    gram = on_input @ on_input.T
    gram.diagonal().add_(4 * gamma(on_input.shape[1] + k + 16) * gram.trace() + TINY)
    factor, failed = torch.linalg.cholesky_ex(gram)
    rows = torch.cat([factor, on_y], 1)
    errors = 1.01 * errors + gamma(16) * (2 + rows.abs().sum(1))
    if failed or not (rows.isfinite().all() and errors.isfinite().all()):
        return None
    gaps = -rows[1:]
    gaps[:, k + 1 :] += torch.eye(k)
    p0, q0 = centre.relu() / width, (-centre).relu() / width
    problem = Problem(rows[0], gaps, p0, q0, errors[1:], len(parts))
    return problem, float(unit), float(errors[0] * unit)
