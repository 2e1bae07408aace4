"""Prove margins on a neighbourhood: a plain backward pass, then a search for the pairs left."""

from typing import Literal

import torch
from torch import Tensor

from margrave.relaxation.ascent import ascend
from margrave.relaxation.neighbourhood import Neighbourhood
from margrave.relaxation.quadratic import Quadratic
from margrave.relaxation.semidefinite import semidefinite_bound
from margrave.relaxation.slopes import Slopes

Method = Literal["linear", "quadratic", "semidefinite"]

ENTRIES_AT_ONCE = 2**21
PAIRS_AT_ONCE = 128
MOST_RIVALS = 32


def margin_changes(
    area: Neighbourhood, labels: Tensor, wanted: Tensor, needed: Tensor, method: Method, steps: int
) -> Tensor:
    """Bound the change of z_label - z_j from below, for the ``wanted`` (example, class) pairs.

    The search stops for a pair once its bound is above ``needed``, which is negative.
    """
    identity = torch.eye(wanted.shape[1], dtype=torch.float64)
    bounds = torch.full_like(needed, -torch.inf)
    widest = max(node.size for node in area.graph.nodes)
    for rivals in (
        wanted.any(0).nonzero()[:, 0].split(1 + ENTRIES_AT_ONCE // (len(labels) * widest))
    ):
        bounds[:, rivals] = area.lowest(area.graph.last, identity[labels, None] - identity[rivals])

    def still_open() -> Tensor:
        return wanted & ~(bounds > needed)

    def search(pairs: Tensor) -> None:
        for part in pairs.nonzero().split(PAIRS_AT_ONCE) if pairs.any() else ():
            examples, classes = part.T
            rows = identity[labels[examples]] - identity[classes]
            found = _searched(area.take(examples), rows, needed[examples, classes], method, steps)
            bounds[examples, classes] = found.maximum(bounds[examples, classes])

    # An example is lost with its hardest rival, so the others wait for that one.
    hardness = torch.where(still_open(), (bounds / needed).nan_to_num(0.0), -torch.inf)
    hardest = still_open() & (identity[hardness.argmax(1)] > 0)
    hardest &= (still_open().sum(1, keepdim=True) <= MOST_RIVALS) & (needed < 0)
    search(hardest)
    search(still_open() & (hardest & ~still_open()).any(1, keepdim=True))
    return bounds


def _searched(
    area: Neighbourhood, rows: Tensor, needed: Tensor, method: Method, steps: int
) -> Tensor:
    if method != "semidefinite":
        return ascend(Quadratic() if method == "quadratic" else Slopes(), area, rows, needed, steps)
    each = range(len(rows))
    return rows.new_tensor(
        [semidefinite_bound(area.take([i]), rows[i], float(needed[i]), steps) for i in each]
    )
