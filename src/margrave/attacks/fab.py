"""The targeted fast adaptive boundary attack."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from margrave.attacks.base import ATTACKS
from margrave.attacks.losses import lead_of
from margrave.attacks.search import Search, SearchState
from margrave.core.settings import checked
from margrave.threats.kind import Kind
from margrave.threats.l2 import L2
from margrave.threats.linf import Linf

OVERSHOOT, RETREAT, MOST_PULL = 1.05, 0.9, 0.1
USUAL_NEWTON_STEPS, MOST_NEWTON_STEPS = 8, 32
# The direction in which a change of each kind gains most along a slope.
HEADINGS: dict[type[Kind], Callable[[Tensor], Tensor]] = {L2: torch.positive, Linf: torch.sign}


def shortest_move(slope: Tensor, height: Tensor, down: Tensor, up: Tensor, kind: Kind) -> Tensor:
    """Return the shortest δ with ``height + slope·δ = 0`` and ``down ≤ δ ≤ up``, row by row.

    The answer is clip(λ e), where e follows the slope (l2) or its signs (l∞). What it gains is
    concave and piecewise linear in λ, so Newton's method from 0 ends exactly, and needs no sort.
    Where the plane misses the limits, every entry goes as far as it can.
    """
    slope = slope * -height.sign()
    heading = HEADINGS[type(kind)](slope)
    rates, wanted = slope * heading, height.abs()
    size = (wanted / rates.sum(-1, keepdim=True)).nan_to_num_(0.0, 0.0)
    for step in range(MOST_NEWTON_STEPS):
        free_move = size * heading
        move = free_move.clamp(down, up)
        missing = wanted - (slope * move).sum(-1, keepdim=True)
        rate = (rates * (move == free_move)).sum(-1, keepdim=True)
        unfinished = (missing > 1e-4 * wanted) & (rate > 0)
        # Further steps leave finished rows as they are, so a GPU waits for this answer only once.
        if (move.is_cpu or step == USUAL_NEWTON_STEPS) and not unfinished.any():
            break
        size = torch.where(unfinished, size + missing / rate, size).nan_to_num_()
    return move


@ATTACKS.register("fab")
@checked
@dataclass(kw_only=True)
class FAB(Search):
    """FAB-T (Croce and Hein, 2020): walk along the linearised boundary towards the input.

    Its points roam outside the ball, so it can break examples whose gradients vanish inside.
    """

    steps: PositiveInt = 100
    targets: PositiveInt = 9
    kinds = tuple(HEADINGS)

    def search(self, batch: SearchState) -> None:
        assert batch.targets is not None
        loss, kind = lead_of(batch.targets), batch.region.threat.additive()

        def size(changes: Tensor) -> Tensor:
            return torch.linalg.vector_norm(changes, kind.order, dim=1, keepdim=True)

        def points_at(changes: Tensor) -> Tensor:
            region = batch.region
            points = region.origins + region.raw(changes.view(region.centres.shape))
            return points.to(region.centres.dtype).clamp(*region.box)

        # Changes are flat, and in the units of the radius.
        down, up = (batch.region.changes(end).flatten(1) for end in batch.region.box)
        changes, nearest = torch.zeros_like(up), torch.zeros_like(up)
        distance = torch.full_like(size(changes), torch.inf)
        for _ in range(self.steps):
            _, height, gradient = batch.probe(points_at(changes), loss)
            slope = batch.region.raw(gradient.to(changes.dtype)).flatten(1)
            peak = slope.abs().amax(1, keepdim=True).clamp_min(torch.finfo(slope.dtype).tiny)
            slope, height = slope / peak, (height[:, None] / peak).to(slope).nan_to_num()
            # The moves from the present point and from the input, solved together.
            starts = torch.stack([changes, torch.zeros_like(changes)])
            heights = torch.stack([height, height - (slope * changes).sum(1, keepdim=True)])
            onward, afresh = shortest_move(slope, heights, down - starts, up - starts, kind)
            near, far = size(onward).clamp_min(1e-8), size(afresh).clamp_min(1e-8)
            pull = (near / (near + far)).clamp_max(MOST_PULL)
            changes = (changes + OVERSHOOT * onward).lerp(OVERSHOOT * afresh, pull)
            changes = changes.nan_to_num(0.0, 0.0, 0.0).clamp(down, up)

            points, reach = points_at(changes), size(changes)
            logits = batch.oracle.logits(points)
            wrong = (logits.argmax(1) != batch.labels)[:, None]
            nearer = wrong & (reach < distance)
            nearest, distance = changes.where(nearer, nearest), reach.where(nearer, distance)
            changes = torch.where(wrong, RETREAT * changes, changes)
            outside = reach > batch.region.radii.view(-1, 1)
            allowed = batch.region.project(points)
            if batch.region.threat.rules:  # Rounding to whole numbers makes another point.
                logits, outside = batch.oracle.logits(allowed), torch.zeros_like(outside)
            changes, nearest, distance, down, up = batch.review(
                allowed,
                logits.masked_fill(outside, torch.nan),
                *(changes, nearest, distance, down, up),
            )
            if batch.over:
                return
        batch.finish(batch.region.project(points_at(nearest), nearest=True))
