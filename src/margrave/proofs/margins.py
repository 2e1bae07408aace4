"""Prove margins on a neighbourhood: a plain backward pass, then a search for the pairs left."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.proofs.ascent import ascend
from margrave.proofs.crown.alpha_crown import Slopes
from margrave.proofs.crown.crown import Neighbourhood
from margrave.proofs.placing import CPU
from margrave.proofs.sdp.sdp_crown import Quadratic
from margrave.proofs.sdp.semidefinite import semidefinite_bound

Method = Literal["linear", "quadratic", "semidefinite"]

ENTRIES_AT_ONCE = 2**21
PAIRS_AT_ONCE = 128
MOST_RIVALS = 32


def margin_changes(
    area: Neighbourhood,
    labels: Tensor,
    wanted: Tensor,
    needed: Tensor,
    method: Method,
    steps: int,
    device: torch.device = CPU,
) -> Tensor:
    """Bound the change of z_label - z_j from below, for the ``wanted`` (example, class) pairs.

    The search runs on ``device``. It stops for a pair once its bound is above ``needed``, which
    is negative. What it finds is confirmed on the CPU, in float64.
    """

    def one_hot(classes: Tensor) -> Tensor:
        return F.one_hot(classes, wanted.shape[1]).double()

    bounds = torch.full_like(needed, -torch.inf)
    widest = max(node.size for node in area.graph.nodes)
    # Each example has its own rivals, filled up with other classes to the longest list.
    listed = wanted.byte().topk(int(wanted.sum(1).max()), sorted=False).indices
    at_once = 1 + ENTRIES_AT_ONCE // (len(labels) * widest)
    for rivals in listed.split(at_once, 1) if wanted.any() else ():
        rows = needed.new_zeros(*rivals.shape, wanted.shape[1]).scatter_(2, rivals[..., None], -1.0)
        rows += one_hot(labels)[:, None]
        bounds.scatter_(1, rivals, area.lowest(area.graph.last, rows))

    def still_open() -> Tensor:
        return wanted & ~(bounds > needed)

    def searched(part: Neighbourhood, rows: Tensor, goals: Tensor) -> Tensor:
        if method != "semidefinite":
            family = Quadratic() if method == "quadratic" else Slopes()
            return ascend(family, part, rows, goals, steps, device)
        each = enumerate(zip(rows, goals.tolist(), strict=True))
        return rows.new_tensor(
            [
                semidefinite_bound(part.take([i]), row, goal, steps, device)
                for i, (row, goal) in each
            ]
        )

    def search(pairs: Tensor) -> None:
        for part in pairs.nonzero().split(PAIRS_AT_ONCE) if pairs.any() else ():
            examples, classes = part.T
            rows = one_hot(labels[examples]) - one_hot(classes)
            found = searched(area.take(examples), rows, needed[examples, classes])
            bounds[examples, classes] = found.maximum(bounds[examples, classes])

    # An example is lost with its hardest rival, so the others wait for that one.
    hardness = torch.where(still_open(), (bounds / needed).nan_to_num(0.0), -torch.inf)
    hardest = still_open() & (one_hot(hardness.argmax(1)) > 0)
    hardest &= (still_open().sum(1, keepdim=True) <= MOST_RIVALS) & (needed < 0)
    search(hardest)
    search(still_open() & (hardest & ~still_open()).any(1, keepdim=True))
    return bounds
