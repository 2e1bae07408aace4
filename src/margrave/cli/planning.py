"""Turn a command's flags into overrides and a checked recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from margrave.core.progress import note
from margrave.data.split import Data
from margrave.recipes.building import build_data
from margrave.recipes.choosing import choose_recipe
from margrave.recipes.reading import checked_recipe, parse_override, recipe_values
from margrave.recipes.schema import Recipe

# The recipe keys that each flag stands for.
_KEYS = {
    "data": ["data.source"],
    "norm": ["threat.norm"],
    "radius": ["threat.radius"],
    "seed": ["train.seed", "data.seed"],
    "limit": ["certify.limit", "audit.limit"],
    "effort": ["certify.effort", "audit.effort"],
}


def overrides_of(sets: list[str] | None, **flags: Any) -> dict[str, Any]:
    given = {
        key: value for flag, value in flags.items() for key in _KEYS[flag] if value is not None
    }
    return given | dict(map(parse_override, sets or []))


def plan_training(name: str | None, overrides: Mapping[str, Any]) -> tuple[str, Recipe, Data]:
    """Return the run's name, its recipe and its data."""
    if name or "data.source" not in overrides:
        recipe = checked_recipe(recipe_values(name or "digits"), overrides)
        return Path(name or "digits").stem, recipe, build_data(recipe)
    of_data = {key: value for key, value in overrides.items() if key.startswith("data.")}
    data = build_data(checked_recipe(recipe_values("digits"), of_data))
    values, reason = choose_recipe(data)
    recipe = checked_recipe(values, overrides)
    note(reason)
    if changed := sorted(overrides.keys() - of_data.keys()):
        note(f"Your flags then set: {', '.join(changed)}.")
    return Path(recipe.data.source).resolve().stem, recipe, data
