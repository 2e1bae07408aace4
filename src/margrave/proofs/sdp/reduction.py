"""Multiply out one example's stable neurons, leaving a small problem in the unstable ones.

Its variables are u = (ξ, y): the part of the input's change that matters, and the change of each
unstable p = ReLU(z).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.rounding import TINY, gamma, lengths
from margrave.proofs.crown.crown import Neighbourhood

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


def reduced(area: Neighbourhood, row: Tensor, most: int) -> tuple[Problem, float, float] | None:
    """Write the target and the unstable z in terms of u. Return the target's unit and error too."""
    nodes, kinks = area.graph.nodes, area.kinks
    places = {i: bend.unstable[0].nonzero()[:, 0] for i, bend in kinks.items()}
    k = sum(map(len, places.values()))
    fits = 0 < k <= min(most, MOST_ENTRIES // max(node.size for node in nodes))
    if not fits or len(kinks) < len(area.bends):
        return None
    # Row 0 is the target. The neurons join as the pass meets them, so it carries few rows at first.
    pending, count = {area.graph.last: row[None]}, 1
    errors, on_y, parts = row.new_zeros(k + 1), row.new_zeros(k + 1, k), []
    for index in range(area.graph.last, 0, -1):
        rows = pending.pop(index)
        if bend := kinks.get(index):
            chosen, slope = places[index], bend.slope.expand(bend.centre.shape[1])
            active = bend.default_choices[0] * ~bend.unstable[0]
            bent = bend.turned(rows) * (1 - slope)
            stray = (active * bend.centre[0] - bend.centre[0].relu()) * ~bend.unstable[0]
            errors[: len(rows)] += lengths(rows) * area.slack[index] + 2 * bent.abs() @ stray.abs()
            fresh = slice(count, count + len(chosen))
            on_y[: len(rows), count - 1 : fresh.stop - 1] = bent[:, chosen]
            errors[fresh] += area.slack[index]
            grown = rows.new_zeros(fresh.stop, len(slope))
            grown[: len(rows)] = bend.turned(rows) * slope + bent * active
            grown[fresh].scatter_(1, chosen[:, None], 1.0)
            pulled, count = [bend.turned(grown)], fresh.stop
            width = torch.maximum(-bend.low, bend.high)[0, chosen]
            parts.append(torch.stack([bend.centre[0, chosen], width]))
        else:
            batched, offset = area.pull(index, rows[None])
            pulled = [each[0] for each in batched]
            errors[: len(rows)] -= offset[0]
        for source, part in zip(nodes[index].inputs, pulled, strict=False):
            earlier = pending.get(source, part[:0])
            longer, shorter = sorted((earlier, part), key=len, reverse=True)
            pending[source] = torch.cat([longer[: len(shorter)] + shorter, longer[len(shorter) :]])
    centre, width = torch.cat(parts, 1)
    on_input, on_y = pending[0] * area.ball.reach[0], on_y * width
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
