"""Find a recipe, apply overrides, and check every key before any data is read."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from margrave.attacks.base import ATTACKS
from margrave.core import plugins
from margrave.core.errors import InputError, unknown, warn
from margrave.core.files import check_version
from margrave.core.registry import Registry
from margrave.core.settings import checked_options, keys_of, validated
from margrave.data.loading import load_data
from margrave.layers.low_rank.convert import to_low_rank
from margrave.models.registry import ARCHITECTURES
from margrave.objectives.step import TERMS
from margrave.optim.registry import OPTIMIZERS
from margrave.recipes.catalogue import bundled_recipes
from margrave.recipes.describing import PYTHON_ONLY, migrated
from margrave.recipes.overrides import UNSET, Overrides, as_mapping, flattened, overridden
from margrave.recipes.schema import VERSION, ModelTable, OptimizerTable, Recipe

# The tables whose name decides which further keys they take, with the name that they default to.
_NAMED: dict[str, tuple[Registry[Any], str | None]] = {
    "model": (ARCHITECTURES, ModelTable().name),
    "optimizer": (OPTIMIZERS, OptimizerTable().name),
    "objective.adversary": (ATTACKS, None),
}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_hint(text, error)}") from error


def _hint(text: str, error: Exception) -> str:
    """Quote the line that TOML refuses, and name the likely slip."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip()
    if re.search(r"[=,\[]\s*[\d.]+\s*/\s*\d", line):
        return f' Put a fraction in quotes, as in "36/255": {line[:200]!r}'
    if "\\" in line:
        return f" Put a path with backslashes in single quotes: {line[:200]}"
    return f" The line is {line[:200]!r}"


def recipe_values(name: str | Path) -> dict[str, Any]:
    """Return the tables of a bundled recipe or a TOML file, unchecked."""
    bundled, path = bundled_recipes(), Path(name)
    if str(name) in bundled:
        return read_toml(bundled[str(name)])
    _check_plain("the recipe's name", str(name))
    if not (path.is_file() or path.suffix or len(path.parts) > 1):
        raise unknown("recipe", str(name), bundled)
    if not (values := read_toml(path)):
        raise InputError(
            f"{path} is empty. For a recipe to start from, run: margrave recipes digits"
        )
    return migrated(values)


def read_recipe(name: str | Path, overrides: Overrides = ()) -> Recipe:
    return checked_recipe(recipe_values(name), overrides)


def checked_recipe(values: Mapping[str, Any], overrides: Overrides = ()) -> Recipe:
    values = changed(values, overrides)
    check_version(values.get("version", VERSION), VERSION, "The recipe")
    if obstacles := values.get(PYTHON_ONLY):
        listed = "; ".join(map(str, obstacles)) if isinstance(obstacles, list) else obstacles
        raise InputError(
            f"This file describes a run from Python with what no recipe can hold: {listed}. "
            "Repeat or resume it with margrave.train, or replace those parts and delete the key "
            f"{PYTHON_ONLY}."
        )
    for key, value in flattened(values).items():
        _check_plain(key, value)
    recipe = validated(Recipe, values)
    plugins.require(recipe.plugins or (), "The recipe, by its key plugins,")
    if recipe.pretrained:
        _refuse_other_models(recipe)
    checked_options(load_data, recipe.data.options, "[data]")
    ARCHITECTURES.check(recipe.model.name, recipe.model.options)
    checked_options(to_low_rank, recipe.model.low_rank or {}, "[model.low_rank]")
    OPTIMIZERS.check(recipe.optimizer.name, recipe.optimizer.options)
    for _, name, options in terms_of(recipe):
        # A teacher is named by its run folder here, and is a module by the time it is built.
        stand_in = {"teacher": nn.Identity()} if "teacher" in options else {}
        TERMS.check(name, options | stand_in)
    if adversary := recipe.objective.adversary:
        ATTACKS.check(adversary.name, adversary.options)
    for name in recipe.audit.attacks or ():
        ATTACKS.check(name, {})
    return recipe


def _refuse_other_models(recipe: Recipe) -> None:
    stated = recipe.model.model_dump(exclude_unset=True, exclude={"low_rank"})
    if keys := [f"model.{key}" for key in stated] + ["train.init"] * bool(recipe.train.init):
        raise InputError(
            f"{', '.join(keys)} cannot be set beside --model or [pretrained], which give the "
            "model. Leave out one or the other."
        )


def changed(values: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Apply ``overrides``. A part that gets another name keeps only the options that it takes."""
    overrides = as_mapping(overrides)
    left = dict.fromkeys(foreign_options(values, overrides), UNSET)
    if left:
        warn(f"Left out, as the newly named part does not take them: {', '.join(left)}.")
    return overridden(overridden(values, left), overrides)


def foreign_options(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """Return the keys of ``values`` that belong to a part which ``overrides`` name anew."""
    flat, keys = flattened(values), []
    for table, (registry, usual) in _NAMED.items():
        name = overrides.get(f"{table}.name")
        if name in registry.names() and name != flat.get(f"{table}.name", usual):
            taken = {"name", "low_rank", *keys_of(registry[str(name)])}
            own = [key.removeprefix(f"{table}.") for key in flat if key.startswith(f"{table}.")]
            keys += [f"{table}.{key}" for key in own if key.partition(".")[0] not in taken]
    return keys


def _check_plain(key: str, value: Any) -> None:
    """Refuse what would fail far from here: in the file system, or in PyTorch's C++."""
    if isinstance(value, list):
        for item in value:
            _check_plain(key, item)
    elif isinstance(value, str) and "\0" in value:
        raise InputError(f"Bad value {value!r} for {key}: it holds a NUL character.")
    elif isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"Bad value {value} for {key}: a whole number must be below 2**63.")


def terms_of(recipe: Recipe) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each term's label, registered name and options. The label is the default name."""
    for label, table in recipe.objective.terms.items():
        options = dict(table)
        yield label, str(options.pop("name", label)), options
