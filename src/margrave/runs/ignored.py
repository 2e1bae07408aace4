"""Settings that a recipe accepts, but that would have no effect on its run."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from margrave.core.errors import InputError, warn
from margrave.core.files import to_json
from margrave.recipes.overrides import UNSET, covers, flattened
from margrave.recipes.schema import Recipe
from margrave.runs.folder import RunFolder

# The options of a BRONet that shape only its convolutions.
_BACKBONE = (
    *("width", "depth", "boundary", "stem_stride", "free_depth"),
    *("neck", "neck_stride", "neck_width"),
)


def starting_blueprint(init: str) -> dict[str, Any]:
    """Return what the run ``init`` says of its model; nothing for a class of the user's."""
    return RunFolder(Path(init)).facts()["model"] or {}


def check_applied(recipe: Recipe, given: Mapping[str, Any], input_shape: tuple[int, ...]) -> None:
    """Refuse the ``given`` overrides that train.init would ignore, and warn of idle ones."""
    keys = [key for key, value in flattened(given).items() if value != UNSET]
    if recipe.train.init:
        replaced = replaced_by_init(recipe)
        if refused := [key for key in replaced if any(covers(each, key) for each in keys)]:
            raise InputError(
                f"{', '.join(refused)} cannot be set beside train.init: training goes on with "
                f"the model of {recipe.train.init} as it is. Leave out one or the other."
            )
    for reason, idle in idle_keys(recipe, input_shape).items():
        if named := [key for key in idle if key in keys]:
            warn(f"Setting {', '.join(named)} has no effect: {reason}.")


def warn_of_replaced_model(recipe: Recipe) -> None:
    """A recipe file may hold both [model] and train.init, as every stored run's does."""
    if recipe.train.init and (replaced := replaced_by_init(recipe)):
        warn(
            f"The model of {recipe.train.init} (train.init) takes the place of the recipe's own, "
            f"so setting {', '.join(replaced)} has no effect."
        )


def replaced_by_init(recipe: Recipe) -> list[str]:
    """Return the keys of [model] that differ from the model that train.init names."""
    blueprint = starting_blueprint(str(recipe.train.init))
    real = {"name": blueprint.get("name"), **blueprint.get("options", {})}
    stated = json.loads(to_json(recipe.model.model_dump(exclude_unset=True)))
    # A dense model is converted as [model.low_rank] says; a converted one stays as it is.
    if "low_rank" in blueprint:
        real["low_rank"] = blueprint["low_rank"]
    else:
        stated.pop("low_rank", None)
    real, stated = flattened(real, "model."), flattened(stated, "model.")
    return [key for key, value in stated.items() if value not in ({}, real.get(key))]


def idle_keys(recipe: Recipe, input_shape: tuple[int, ...]) -> dict[str, Iterable[str]]:
    """Return the keys that the rest of the recipe leaves nothing to act on, by the reason."""
    idle: dict[str, Iterable[str]] = {}
    model, schedule = recipe.model, recipe.train.schedule
    if schedule == "constant" or isinstance(schedule, list):
        idle["this train.schedule does not decay"] = ("train.decay_from", "train.final_lr")
    is_dense = len(input_shape) != 3 or model.options.get("stem") == "none"
    if model.name == "bronet" and is_dense:
        reason = "this BRONet has only dense layers, sized by dense_width and dense_depth"
        idle[reason] = [f"model.{key}" for key in _BACKBONE]
    return idle
