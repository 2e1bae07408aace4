"""What may happen to each column of a table, or to each channel, besides the radius."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from margrave.core.columns import Column, Kind
from margrave.core.errors import InputError
from margrave.core.text import first_few
from margrave.threats.constants import exact, listed, plain, tensor_like

# 29% of 100 is 28.999999999999996 in floats, and must still allow a whole step of 29.
WHOLE_SLACK = 1 + 1e-12
MOST_NAMED = 5

Limit = float | str


def amount_and_share(limit: Limit) -> tuple[float, float]:
    """Read -3 as (-3, 0), and "-10%" as (0, -0.1)."""
    if isinstance(limit, str) and limit.strip().endswith("%"):
        return 0.0, float(limit.strip()[:-1]) / 100
    return float(limit), 0.0


@dataclass(frozen=True)
class Rule:
    """One column or channel, whose places lie along an input's first axis.

    The fields up to ``non_negative`` come from the data's ``Column``, and the rest from the user.
    ``limits`` say how far the value may fall and rise.
    """

    name: str
    indices: tuple[NonNegativeInt, ...]
    kind: Kind = "number"
    gap: NonNegativeInt | None = None
    whole: bool = False
    non_negative: bool = False
    frozen: bool = False
    unit: PositiveFloat | None = None
    limits: tuple[Limit, Limit] | None = None

    @classmethod
    def of(cls, column: Column) -> "Rule":
        whole = column.whole and not column.categories
        non_negative = column.kind == "number" and column.non_negative
        return cls(column.name, column.indices, column.kind, column.gap, whole, non_negative)

    @property
    def is_categorical(self) -> bool:
        return self.kind not in ("number", "date")

    @property
    def ends(self) -> tuple[float, ...]:
        """The amount and the share by which it may fall, and then those by which it may rise."""
        fall, rise = self.limits or (-math.inf, math.inf)
        return (*amount_and_share(fall), *amount_and_share(rise))

    @property
    def moves(self) -> bool:
        return not (self.frozen or self.is_categorical) and any(self.ends)

    @property
    def allows_a_step(self) -> bool:
        """Whether its limits let some whole number move."""
        fall, fall_share, rise, rise_share = self.ends
        return bool(fall_share or rise_share) or max(-fall, rise) >= 1


class _Places(NamedTuple):
    """The rules as tensors that broadcast over an input."""

    fall: Tensor
    fall_share: Tensor
    rise: Tensor
    rise_share: Tensor
    whole: Tensor
    non_negative: Tensor
    gap: Tensor  # The place that marks this one as empty, or -1.


@dataclass(frozen=True)
class Rules:
    """The rules of all columns, over ``places`` places, and how many ``categories`` may change.

    ``usual`` is the scale before any column was frozen or given a unit.
    """

    columns: tuple[Rule, ...]
    places: PositiveInt
    categories: NonNegativeInt = 0
    usual: Any = None

    def __post_init__(self) -> None:
        if self.usual is not None:
            object.__setattr__(self, "usual", plain(self.usual, "scale="))
        for rule in self.columns:
            fall, fall_share, rise, rise_share = rule.ends
            if not (fall + fall_share <= 0 <= rise + rise_share and rise_share - fall_share < 1e30):
                raise InputError(
                    f"The limits of {rule.name!r} must be a fall of 0 or less and a rise of 0 or "
                    f'more, such as ["-10%", 0] or [0, inf], not {list(rule.limits or ())}.'
                )
            if max(*rule.indices, rule.gap or 0) >= self.places:
                raise InputError(f"The column {rule.name!r} lies outside the input.")

    @classmethod
    def of(cls, columns: Any, scale: Any) -> "Rules":
        """Return the rules that follow from a table's columns alone."""
        if not isinstance(columns, list | tuple) or {type(each) for each in columns} != {Column}:
            raise InputError(f"rules= takes the columns of a table, data.columns, not {columns!r}.")
        places = 1 + max(max(*each.indices, each.gap or 0) for each in columns)
        rules = cls(tuple(map(Rule.of, columns)), places, usual=scale)
        if isinstance(rules.usual, tuple) and exact(rules.usual).shape not in ((1,), (places,)):
            raise InputError(f"scale= must have one entry for each of the {places} features.")
        return rules

    def fit(self, scale: Any) -> bool:
        """Tell whether ``scale`` is 0 wherever no number may move."""
        moves = exact(self.by_place(lambda rule: rule.moves, False)).bool()
        units = exact(1.0 if scale is None else scale)
        fits = units.shape[:1] == moves.shape and not units[~moves].any()
        return fits or bool(moves.all()) or not units.any()

    @property
    def are_idle(self) -> bool:
        """Whether they allow just what a threat without rules does."""
        return all(rule == Rule(rule.name, rule.indices) for rule in self.columns)

    @cached_property
    def swappable(self) -> tuple[Rule, ...]:
        """The categorical columns that may change."""
        free = (rule for rule in self.columns if rule.is_categorical and not rule.frozen)
        return tuple(free) if self.categories else ()

    def scale(self, axes: int) -> Any:
        """Return the scale for inputs of that many axes: 0 wherever no number may move."""
        given = exact(self.by_place(lambda r: (r.unit or math.nan) if r.moves else 0, 0))
        if given.isnan().all():
            return self.usual
        given = given.view(-1, *[1] * (axes - 1))
        return exact(1.0 if self.usual is None else self.usual).where(given.isnan(), given)

    def by_place(self, value: Callable[[Rule], Any], other: Any) -> tuple[Any, ...]:
        """List ``value(rule)`` for the places of each rule, and ``other`` for the rest."""
        values = {index: value(rule) for rule in self.columns for index in rule.indices}
        return tuple(values.get(place, other) for place in range(self.places))

    def room(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far each number may fall (≤ 0) and rise (≥ 0), for float64 ``inputs``.

        A value that is negative already may fall further, as a fraction may stay a fraction.
        """
        places, size = self._places(inputs), inputs.abs()
        down, up = places.fall + places.fall_share * size, places.rise + places.rise_share * size
        down = down.maximum(-inputs).where((places.non_negative != 0) & (inputs >= 0), down)
        whole, empty = self.whole(inputs), self.empty(inputs)
        down, up = (whole_steps(end).where(whole, end).masked_fill(empty, 0) for end in (down, up))
        return down, up

    def whole(self, inputs: Tensor) -> Tensor:
        """Mark the values that must stay whole numbers."""
        return (self._places(inputs).whole != 0) & (inputs == inputs.round())

    def empty(self, inputs: Tensor) -> Tensor:
        """Mark the places of the cells that are empty, and so stay."""
        gap = self._places(inputs).gap
        return (gap >= 0) & (inputs.index_select(1, gap.flatten().clamp(min=0).long()) != 0)

    def record(self) -> dict[str, Any]:
        columns = [
            asdict(rule) | {"indices": [*rule.indices], "limits": rule.limits and [*rule.limits]}
            for rule in self.columns
        ]
        counts = {"places": self.places, "categories": self.categories}
        return {"columns": columns, **counts, "usual": listed(self.usual)}

    def __str__(self) -> str:
        def named(title: str, parts: Iterable[str]) -> str:
            shown = list(parts)
            return f"{title} {first_few(shown, MOST_NAMED)}" if shown else ""

        rules, moving = self.columns, [rule for rule in self.columns if rule.moves]
        count = min(self.categories, len(self.swappable))
        swaps = f"{count} categorical column{'s' * (count > 1)}" if count else "no category"
        parts = [
            named("frozen:", (rule.name for rule in rules if rule.frozen)),
            named("own units:", (f"{rule.name} {rule.unit:g}" for rule in moving if rule.unit)),
            named("limits:", (f"{r.name} {_span(r.limits)}" for r in rules if r.limits)),
            f"{swaps} may change" * any(rule.is_categorical for rule in rules),
            "whole numbers stay whole" * any(rule.whole for rule in moving),
            named("never negative:", (rule.name for rule in moving if rule.non_negative)),
            "gaps stay gaps" * any(rule.gap is not None for rule in rules),
        ]
        return "; ".join(filter(None, parts))

    @cached_property
    def _table(self) -> tuple[Any, ...]:
        def row(rule: Rule) -> tuple[float, ...]:
            gap = -1 if rule.gap is None else rule.gap
            ends = rule.ends if rule.moves else (0.0,) * 4
            return (*ends, float(rule.whole), float(rule.non_negative), gap)

        return self.by_place(row, (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1))

    def _places(self, inputs: Tensor) -> _Places:
        table = tensor_like(inputs.new_empty((), dtype=torch.float64), self._table)
        return _Places(*(each.reshape(-1, *[1] * (inputs.ndim - 2)) for each in table.T))


def whole_steps(changes: Tensor) -> Tensor:
    """Round float64 limits on a change towards 0, to whole numbers."""
    return (changes * WHOLE_SLACK).trunc()


def _span(limits: tuple[Limit, Limit]) -> str:
    return " to ".join(each if isinstance(each, str) else f"{each:g}" for each in limits)
