"""A sweep: every combination of some overrides to a recipe, each with several seeds."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field, PositiveInt

from margrave.core.errors import InputError, warn
from margrave.core.files import check_version
from margrave.core.settings import Strict, validated
from margrave.recipes.catalogue import bundled_sweeps
from margrave.recipes.overrides import covers, flattened, parse_value
from margrave.recipes.reading import changed, checked_recipe, read_toml, recipe_values
from margrave.recipes.schema import VERSION, Recipe

MOST_RUNS = 10_000

# A recipe key's values, or labelled choices that each set several keys.
Axis = list[Any] | dict[str, dict[str, Any]]
Choice = tuple[str, dict[str, Any]]


class SweepFile(Strict):
    version: int = VERSION
    recipe: str
    seeds: PositiveInt = 3
    set: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Axis] = Field(default_factory=dict)


@dataclass(frozen=True)
class Point:
    """One choice on each axis, all that the user set for it, and its recipe for each seed."""

    choices: dict[str, str]
    overrides: dict[str, Any]
    recipes: list[Recipe]

    def __str__(self) -> str:
        return ", ".join(f"{axis} {label}" for axis, label in self.choices.items())


def read_sweep(
    name: str,
    grid: Sequence[str],
    seeds: int | None,
    overrides: Mapping[str, Any],
    firm: Collection[str] = (),
) -> list[Point]:
    """Return the points of a sweep, every recipe checked. ``name`` may be a plain recipe.

    The grid takes precedence over ``overrides``, but may not leave a ``firm`` one without effect.
    """
    sweep = _sweep_file(name)
    values = recipe_values(sweep.recipe)
    _warn_of_replaced_tables(values, sweep.set)
    base = changed(changed(values, sweep.set), overrides)
    axes = {key: _choices(key, axis) for key, axis in (sweep.grid | _parse_axes(grid)).items()}
    _check_not_silenced(firm, axes)
    seeds = seeds or sweep.seeds
    if (runs := seeds * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"This sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}.")
    points = []
    for picked in itertools.product(*axes.values()):
        changes = {key: value for _, each in picked for key, value in each.items()}
        values = changed(base, changes)
        first = checked_recipe(values).train.seed
        recipes = [checked_recipe(values, {"train.seed": first + step}) for step in range(seeds)]
        labels = {axis: label for axis, (label, _) in zip(axes, picked, strict=True)}
        points.append(Point(labels, {**overrides, **changes}, recipes))
    return points


def _sweep_file(name: str) -> SweepFile:
    values = read_toml(bundled_sweeps()[name]) if name in bundled_sweeps() else recipe_values(name)
    if not values.keys() & {"recipe", "grid"}:
        return SweepFile(recipe=name)
    if isinstance(values.get("grid"), dict):
        values["grid"] = _dotted(values["grid"])
    sweep = validated(SweepFile, values)
    check_version(sweep.version, VERSION, name)
    return sweep


def _dotted(grid: dict[str, Any]) -> dict[str, Any]:
    """Join a key that TOML split for want of quotes. Labelled choices hold tables, not lists."""
    axes: dict[str, Any] = {}
    for key, axis in grid.items():
        is_split = isinstance(axis, dict) and any(isinstance(v, list) for v in axis.values())
        axes |= flattened({key: axis}) if is_split else {key: axis}
    return axes


def _warn_of_replaced_tables(values: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Without quotes, train.epochs = 8 is a new table [train] that holds nothing else."""
    whole = tuple(f"{key}." for key, value in changes.items() if key in values and value != "unset")
    kept = flattened(changes)
    if lost := [key for key in flattened(values) if key.startswith(whole) and key not in kept]:
        warn(
            f"[set] replaces whole tables of the recipe, which loses {', '.join(lost)}. "
            'To change one key, put it in quotes, as in "train.epochs" = 8.'
        )


def _parse_axes(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Flags on one key add up to one axis."""
    axes: dict[str, list[Any]] = {}
    for text in texts:
        key, _, listed = (part.strip() for part in text.partition("="))
        if not (key and listed):
            raise InputError(f"--grid takes key=a,b, such as train.epochs=5,10, not {text!r}.")
        values = parse_value(f"[{listed}]")
        if not isinstance(values, list):
            values = [parse_value(word.strip()) for word in listed.split(",")]
        axes.setdefault(key, []).extend(values)
    return axes


def _choices(key: str, axis: Axis) -> list[Choice]:
    if not axis:
        raise InputError(f"The grid's axis {key} has no values.")
    if isinstance(axis, dict):
        return list(axis.items())
    return list({str(value): (str(value), {key: value}) for value in axis}.values())


def _check_not_silenced(firm: Collection[str], axes: Mapping[str, list[Choice]]) -> None:
    for key, (axis, choices) in itertools.product(firm, axes.items()):
        if all(any(covers(each, key) for each in changes) for _, changes in choices):
            raise InputError(
                f"{key} is set on the command line, but the grid's axis {axis} sets it in every "
                f"run. Leave it out, or choose that axis's values with --grid."
            )
