"""Find a recipe, apply overrides, and check every key before any data is read."""

import copy
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from margrave.attacks.base import ATTACKS
from margrave.core.errors import InputError, unknown
from margrave.core.files import check_version
from margrave.core.registry import checked_options
from margrave.core.schema import validated
from margrave.data.loading import load_data
from margrave.layers.low_rank.convert import to_low_rank
from margrave.models.registry import ARCHITECTURES
from margrave.objectives.step import TERMS
from margrave.optim.registry import OPTIMIZERS
from margrave.recipes.catalogue import bundled_recipes
from margrave.recipes.schema import VERSION, Recipe

Overrides = Mapping[str, Any] | Sequence[str]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def recipe_values(name: str | Path) -> dict[str, Any]:
    """Return the tables of a bundled recipe or a TOML file, unchecked."""
    bundled, path = bundled_recipes(), Path(name)
    if str(name) in bundled:
        return read_toml(bundled[str(name)])
    if not (path.is_file() or path.suffix or len(path.parts) > 1):
        raise unknown("recipe", str(name), bundled)
    return read_toml(path)


def read_recipe(name: str | Path, overrides: Overrides = ()) -> Recipe:
    return checked_recipe(recipe_values(name), overrides)


def checked_recipe(values: Mapping[str, Any], overrides: Overrides = ()) -> Recipe:
    values = overridden(values, overrides)
    check_version(values.get("version", VERSION), VERSION, "The recipe")
    recipe = validated(Recipe, values)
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
    return recipe


def terms_of(recipe: Recipe) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each term's label, registered name and options. The label is the default name."""
    for label, table in recipe.objective.terms.items():
        options = dict(table)
        yield label, str(options.pop("name", label)), options


def parse_override(text: str) -> tuple[str, Any]:
    """Split ``key=value``. The value is TOML if it reads as such, and otherwise text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes key=value, such as train.epochs=5, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def overridden(values: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Set dotted keys in a copy of ``values``. The value "unset" removes a key or a table."""
    result = copy.deepcopy(dict(values))
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
    for key, value in pairs:
        *path, last = key.split(".")
        table = result
        for part in path:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"Cannot set {key}: {part} is a value, not a table.")
        if value == "unset":
            table.pop(last, None)
        else:
            table[last] = copy.deepcopy(value)
    return result


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
