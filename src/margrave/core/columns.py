"""A column of a table, and the features that stand for it in a model's input."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["number", "date", "category"]


@dataclass(frozen=True)
class Column:
    """``indices`` are the places in an input of the column's value.

    A number has one place, and holds the value as written. So has a date, which holds the days
    since 1970-01-01. A category has one place for each of ``categories``: 1 in its own and 0 in
    the others, or 0 in all of them if the cell is empty or training never saw it.

    ``gap`` is a further place, for columns with empty cells. It holds 1 for such a cell, whose
    number or date is then ``fill``, and 0 otherwise. ``low`` and ``high`` are the extremes of the
    training rows, and ``whole`` says that all their values were whole numbers. The last
    three fields say how the training rows spelt an amount or a date.
    """

    name: str
    indices: tuple[int, ...]
    kind: Kind = "number"
    categories: tuple[str, ...] = ()
    gap: int | None = None
    fill: float | None = None
    low: float | None = None
    high: float | None = None
    whole: bool = False
    currency: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

    @property
    def non_negative(self) -> bool:
        return self.low is not None and self.low >= 0

    @property
    def features(self) -> tuple[str, ...]:
        """Name the places of ``indices``, and then that of ``gap``."""
        named = [f"{self.name}={each}" for each in self.categories]
        named = named if self.kind == "category" else [self.name]
        return (*named, *[f"{self.name} is missing"] * (self.gap is not None))
