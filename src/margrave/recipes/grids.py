"""A sweep: every combination of some overrides to a recipe, each with several seeds."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field, PositiveInt

from margrave.core.errors import InputError
from margrave.core.files import check_version
from margrave.core.schema import Strict, validated
from margrave.recipes.catalogue import bundled_sweeps
from margrave.recipes.overrides import overridden, parse_override
from margrave.recipes.reading import (
    checked_recipe,
    read_toml,
    recipe_values,
)
from margrave.recipes.schema import VERSION, Recipe

# A recipe key's values, or labelled choices that each set several keys.
Axis = list[Any] | dict[str, dict[str, Any]]


class SweepFile(Strict):
    version: int = VERSION
    recipe: str
    seeds: PositiveInt = 3
    set: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Axis] = Field(default_factory=dict)


@dataclass(frozen=True)
class Point:
    """One choice on each axis, and its recipe for each seed."""

    choices: dict[str, str]
    recipes: list[Recipe]


def read_sweep(
    name: str, grid: Sequence[str], seeds: int | None, overrides: Mapping[str, Any]
) -> list[Point]:
    """Return the points of a sweep, every recipe checked. ``name`` may be a plain recipe."""
    values = read_toml(bundled_sweeps()[name]) if name in bundled_sweeps() else recipe_values(name)
    sweep = validated(SweepFile, values) if "recipe" in values else SweepFile(recipe=name)
    check_version(sweep.version, VERSION, name)
    base = overridden(overridden(recipe_values(sweep.recipe), sweep.set), overrides)
    axes = sweep.grid | dict(map(_parse_axis, grid))
    points = []
    for picked in itertools.product(*(_choices(key, axis) for key, axis in axes.items())):
        changed = overridden(base, {k: v for _, changes in picked for k, v in changes.items()})
        first = checked_recipe(changed).train.seed
        repeats = range(first, first + (seeds or sweep.seeds))
        recipes = [checked_recipe(changed, {"train.seed": seed}) for seed in repeats]
        points.append(Point(dict(zip(axes, (label for label, _ in picked), strict=True)), recipes))
    return points


def _parse_axis(text: str) -> tuple[str, Axis]:
    key, equals, listed = text.partition("=")
    if not (equals and listed):
        raise InputError(f"--grid takes key=a,b, such as train.epochs=5,10, not {text!r}.")
    values = parse_override(f"{key}=[{listed}]")[1]
    if not isinstance(values, list):
        values = [parse_override(f"{key}={word}")[1] for word in listed.split(",")]
    return key.strip(), values


def _choices(key: str, axis: Axis) -> list[tuple[str, dict[str, Any]]]:
    if not axis:
        raise InputError(f"The grid's axis {key} has no values.")
    return list(axis.items()) if isinstance(axis, dict) else [(str(v), {key: v}) for v in axis]
