"""Hold out whole groups or the latest rows, and notice identifiers that cross the splits."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from margrave.data.sampling import draw

NO_VALUE = 0


@dataclass(frozen=True, eq=False)
class Ties:
    """What a table says about how its rows belong together, with one entry for each row.

    ``groups`` and ``times`` are the columns data.group and data.time. ``identifiers`` are columns
    that were left out. Names are hashed, and an empty cell is NO_VALUE. ``copies`` are keys of the
    rows from before the encoding was learnt, so that learning it cannot move a row.
    """

    groups: Tensor | None = None
    times: Tensor | None = None
    identifiers: Mapping[str, Tensor] = field(default_factory=dict)
    copies: Tensor | None = None

    @property
    def decide_splits(self) -> bool:
        return self.groups is not None or self.times is not None

    def held(self, rows: Tensor, labels: Tensor, share: float, seed: int) -> Tensor:
        """Return a mask on about ``share`` of ``rows``, which never takes them all."""
        if not share or not len(rows):
            return torch.zeros(len(rows), dtype=torch.bool)
        groups = torch.arange(len(rows))
        if self.groups is not None:
            groups = self.groups[rows].unique(return_inverse=True)[1]
        if self.times is not None:
            return _latest(_least(self.times[rows], groups)[groups], share)
        # A group counts for its rarest class, so that a rare class reaches every split.
        rarity = labels.bincount().argsort(stable=True).argsort()[labels]
        order, held = draw(_least(rarity, groups), share, seed)
        if len(held) > 1 and not held.any():
            held[order[0]] = True
        return held[groups]


def _least(values: Tensor, groups: Tensor) -> Tensor:
    least = values.new_zeros(int(groups.max()) + 1)
    return least.scatter_reduce(0, groups, values, "amin", include_self=False)


def _latest(times: Tensor, share: float) -> Tensor:
    """Cut between two different times, as near to ``share`` as they allow."""
    distinct, counts = times.unique(return_counts=True)
    if len(distinct) < 2:
        return torch.zeros(len(times), dtype=torch.bool)
    later = len(times) - counts.cumsum(0)[:-1]
    return times > distinct[(later - share * len(times)).abs().argmin()]


def leak_warnings(ties: Mapping[str, Ties], name: str, rows: Tensor) -> list[str]:
    """Say how the test examples, ``rows`` of the table ``name``, are tied to the other rows."""
    if name not in ties or "train" not in ties:
        return []
    test, train = ties[name], ties["train"]

    def others(values: Tensor) -> Tensor:
        return values if name != "train" else values[~torch.isin(torch.arange(len(values)), rows)]

    lines = []
    for column, values in test.identifiers.items():
        ours, theirs = values[rows], others(train.identifiers.get(column, values[:0]))
        if name != "train" and len(theirs.unique()) == len(theirs):
            continue  # Each file numbers its own rows.
        if count := int((torch.isin(ours, theirs) & (ours != NO_VALUE)).sum()):
            advice = f" To keep such rows together, set data.group={column!r}." * (name == "train")
            lines.append(
                f"{count:,} of the {len(rows):,} test rows share their {column!r} with rows "
                f"outside the test split, so the figures may be too high for new ones.{advice}"
            )
    if test.times is not None and train.times is not None and len(rows):
        count = int((others(train.times) > test.times[rows].min()).sum())
        why = ", as groups stay whole and go by their first row" * (name == "train")
        if count and (name != "train" or test.groups is not None):
            lines.append(f"{count:,} other rows are later than the first test row{why}.")
    return lines
