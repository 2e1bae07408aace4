"""Set up every point of a sweep before any of them trains."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from margrave.core.errors import InputError, MargraveError, warn
from margrave.core.identity import model_identity
from margrave.data.split import Data
from margrave.recipes.grids import Point
from margrave.recipes.overrides import flattened
from margrave.recipes.schema import Recipe
from margrave.runs.ignored import check_applied, idle_keys, warn_of_replaced_model
from margrave.runs.training import prepared


def rehearse(
    points: Sequence[Point], data_for: Callable[[Recipe], Data], device: str | None
) -> None:
    """Refuse a point that cannot train, and an axis that makes no difference."""
    effects = []
    for point in points:
        try:
            effects.append(_effect(point, data_for(point.recipes[0]), device))
        except MargraveError as error:
            raise InputError(f"With {point}: {error}" if point.choices else str(error)) from error
    for axis in points[0].choices:
        _check_axis(axis, points, effects)
    first_with: dict[str, int] = {}
    for number, effect in enumerate(effects, 1):
        if (first := first_with.setdefault(effect, number)) != number:
            warn(f"#{number} ({points[number - 1]}) is the same run as #{first}.")


def _effect(point: Point, data: Data, device: str | None) -> str:
    """Return a text that two points share only if they train and judge alike."""
    recipe = point.recipes[0]
    check_applied(recipe, point.overrides, data.input_shape)
    warn_of_replaced_model(recipe)
    model = prepared(recipe, data, device)[0].model
    idle = set(itertools.chain(*idle_keys(recipe, data.input_shape).values()))
    # The model that was built stands in for its options, some of which others switch off.
    settings: dict[str, Any] = {
        key: value
        for key, value in flattened(recipe.values()).items()
        if key not in idle and not key.startswith("model.")
    }
    for table, split in (("train", data.train), ("certify", data.test), ("audit", data.test)):
        settings[f"{table}.limit"] = min(settings.get(f"{table}.limit", len(split)), len(split))
    return repr((model_identity(model, data.input_shape), model, sorted(settings.items())))


def _check_axis(axis: str, points: Sequence[Point], effects: Sequence[str]) -> None:
    along: dict[tuple[str, ...], set[str]] = {}
    for point, effect in zip(points, effects, strict=True):
        others = tuple(label for name, label in point.choices.items() if name != axis)
        along.setdefault(others, set()).add(effect)
    has_choices = len(along) < len(points)
    if has_choices and all(len(found) == 1 for found in along.values()):
        raise InputError(
            f"The grid's axis {axis} changes nothing: with the other settings, each of its "
            "values gives the same run. Leave it out."
        )
