"""The changes of category that a threat allows: all of them, for proofs and for attacks."""

import itertools
from collections.abc import Iterator
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.threats.constants import tensor_like
from margrave.threats.rules import Rules

MOST_SWAPS = 20_000


class Swaps:
    """A swap sets from 1 to ``rules.categories`` columns, each to one of its categories.

    A row that a swap has changed is a variant. Inputs are ``(batch, places)``.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules, self.most = rules, min(rules.categories, len(rules.swappable))
        numbers = {rule.name: number for number, rule in enumerate(rules.swappable)}
        self._columns = rules.by_place(lambda rule: numbers.get(rule.name, -1), -1)
        # ways[j] counts the swaps that set j columns.
        ways = [1] + [0] * self.most
        for rule in rules.swappable:
            ways = [a + b * len(rule.indices) for a, b in zip(ways, [0, *ways], strict=False)]
        self.count = sum(ways[1:])
        if self.count > MOST_SWAPS:
            raise InputError(
                f"Changing {self.most} categorical columns gives {self.count:,} variants of a row, "
                f"and at most {MOST_SWAPS:,} can be covered. Lower threat.categories, or name "
                "columns with many categories in threat.frozen."
            )

    def columns(self, like: Tensor) -> Tensor:
        """Number each place by its column among those that may change; -1 for other places."""
        return tensor_like(like.new_empty((), dtype=torch.long), self._columns)

    def applied(self, inputs: Tensor, swaps: Tensor) -> tuple[Tensor, Tensor]:
        """Give each row its swap, and mark where that changed every column that it sets.

        A row that is not marked equals the input, or the variant of a smaller swap.
        """
        places, columns = self._places.to(inputs.device)[swaps], self.columns(inputs)
        within = columns[places][:, :, None] == columns
        changed = inputs.masked_fill(within.any(1), 0).scatter(1, places, 1)
        changed = inputs.where(self.rules.empty(inputs), changed)
        return changed, (within & (changed != inputs)[:, None]).any(2).all(1)

    def variants(self, inputs: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield every variant of every row once, at most ``size`` at a time: row, swap, variant."""
        total = len(inputs) * self.count
        for start in range(0, total, size):
            pairs = torch.arange(start, min(start + size, total), device=inputs.device)
            rows, swaps = pairs // self.count, pairs % self.count
            changed, new = self.applied(inputs[rows], swaps)
            if len(kept := new.nonzero()[:, 0]):
                yield rows[kept], swaps[kept], changed[kept]

    def permit(self, points: Tensor, inputs: Tensor) -> Tensor:
        """Mark the points whose categories are those of the input or of one of its variants."""
        numbers = torch.arange(len(self.rules.swappable), device=inputs.device)
        members = (self.columns(inputs)[:, None] == numbers).double()

        def count(marks: Tensor) -> Tensor:
            return marks.double() @ members

        changed = count(points != inputs) > 0
        one_is_set = (count(points == 1) == 1) & (count(points != 0) == 1)
        valid = one_is_set & (count(self.rules.empty(inputs)) == 0)
        return (valid | ~changed).all(1) & (changed.sum(1) <= self.most)

    @cached_property
    def _places(self) -> Tensor:
        """The places that each swap sets to 1. A small swap repeats its first."""
        places = [
            (*chosen, *[chosen[0]] * (self.most - size))
            for size in range(1, self.most + 1)
            for rules in itertools.combinations(self.rules.swappable, size)
            for chosen in itertools.product(*(rule.indices for rule in rules))
        ]
        return torch.tensor(places, device="cpu")


@lru_cache(maxsize=8)
def swaps_of(rules: Rules) -> Swaps | None:
    return Swaps(rules) if rules.swappable else None
