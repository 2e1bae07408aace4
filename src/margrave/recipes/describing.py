"""Describe a run made from Python as a recipe.

What no recipe can name, such as a user's own class, stands under its Python name and is listed
under the key ``python_only``, which makes the file a record that cannot be trained from.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from margrave.attacks.base import ATTACKS
from margrave.core.errors import InputError
from margrave.core.registry import Registry
from margrave.core.settings import keys_of
from margrave.data.loading import recipe_options
from margrave.data.split import Data
from margrave.models.registry import ARCHITECTURES
from margrave.objectives.objective import Objective
from margrave.objectives.step import TERMS
from margrave.optim.registry import OPTIMIZERS
from margrave.threats.threat import Threat

Tables = dict[str, Any]

PYTHON_ONLY = "python_only"
NO_SOURCE = "given in Python"

# The recipe names of optimizers that functions build, by the class that they build.
_OPTIMIZER_NAMES = {
    "AdamW": "adam",
    "Adam": "adam",
    "SGD": "sgd",
    "NAdam": "nadam",
    "LookaheadNAdam": "nadam",
}
# PyTorch's further options, with the values that those functions leave them at.
_FIXED = {"betas": [0.9, 0.999], "eps": 1e-8, "momentum_decay": 4e-3}
# These choose among implementations of one update.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# A run that was described before a term had these keys trained with these values.
_LATER_KEYS = {"mtl_ibp": {"bounded_share": 1.0, "statistics": "clean"}}


def describe(
    model: nn.Module, data: Data, threat: Threat, objective: Objective, optimizer: Optimizer
) -> Tables:
    blueprint = getattr(model, "blueprint", {"name": type(model).__name__, "options": {}})
    terms = {label: _described(term, TERMS) for label, term in objective.terms.items()}
    adversary = objective.adversary and _described(objective.adversary, ATTACKS)
    tables = toml_values(
        {
            "data": {"source": data.source or NO_SOURCE, **recipe_options(data)},
            "model": {
                "name": blueprint["name"],
                **blueprint["options"],
                "low_rank": blueprint.get("low_rank"),
            },
            "threat": {"norm": threat.norm, "radius": threat.radius, "box": _box(threat, data)},
            "objective": {
                "terms": terms,
                "adversary": adversary,
                "power_iterations": objective.power_iterations,
            },
            "smoothing": objective.sigma and {"sigma": objective.sigma},
            "optimizer": {
                "name": type(optimizer).__name__,
                **optimizer.defaults,
                "lookahead": getattr(optimizer, "period", None),
            },
        }
    )
    return _named(tables, list(_unseen(model, data, threat, objective, optimizer)))


def migrated(values: Mapping[str, Any]) -> Tables:
    """Bring a description by margrave 0.1.0 up to date. Any other recipe stays as it is."""
    return _named(copy.deepcopy(dict(values)), []) if _is_old(values) else dict(values)


def comparable(stored: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[Tables, Tables]:
    """Return a run's stored recipe and today's, without what the stored one could not hold."""
    pair = copy.deepcopy((migrated(stored), dict(now)))
    for tables in pair:
        tables.pop(PYTHON_ONLY, None)
        for label, term in tables.get("objective", {}).get("terms", {}).items():
            term.update(_LATER_KEYS.get(term.get("name", label), {}) | term)
    if _is_old(stored):
        pair[1]["threat"].pop("box", None)
        pair[1]["optimizer"].pop("lookahead", None)
    return pair


def _is_old(values: Mapping[str, Any]) -> bool:
    """That release wrote out every default, and named each optimizer by its class."""
    try:
        is_whole = "checkpoint_seconds" in values["train"] and "terms" in values["objective"]
        is_whole = is_whole and "name" in values["model"] and "source" in values["data"]
        by_class = values["optimizer"]["name"] not in OPTIMIZERS.names()
    except (KeyError, TypeError):
        return False
    return is_whole and by_class and "lr" in values["optimizer"] and PYTHON_ONLY not in values


def _named(tables: Tables, obstacles: list[str]) -> Tables:
    """Give the optimizer its recipe name, and list all that has none."""
    if tables["data"]["source"] == NO_SOURCE:
        obstacles.append("examples that were given as tensors or a Dataset")
    if tables["model"]["name"] not in ARCHITECTURES.names():
        obstacles.append(f"the model {tables['model']['name']}, which margrave did not build")
    objective = tables["objective"]
    parts: list[tuple[Registry[Any], Tables]] = [
        (TERMS, {"name": label, **term}) for label, term in objective["terms"].items()
    ]
    parts += [(ATTACKS, objective["adversary"])] if "adversary" in objective else []
    for registry, table in parts:
        try:
            registry.check(table["name"], {k: v for k, v in table.items() if k != "name"})
        except InputError:
            obstacles.append(f"the {registry.kind} {table['name']}, which holds Python objects")
    if optimizer := _named_optimizer(tables["optimizer"]):
        tables["optimizer"] = optimizer
    else:
        obstacles.append(f"the optimizer {tables['optimizer']['name']} with these options")
    return {PYTHON_ONLY: obstacles} | tables if obstacles else tables


def _named_optimizer(table: Tables) -> Tables | None:
    options = {key: value for key, value in table.items() if key not in _IMPLEMENTATION}
    kind = options.pop("name")
    names = {OPTIMIZERS[name].__name__: name for name in OPTIMIZERS.names()} | _OPTIMIZER_NAMES
    if (name := names.get(kind)) is None:
        return None
    decoupled = options.pop("decoupled_weight_decay", kind == "AdamW")
    if options.get("weight_decay") and decoupled != (name in ("adam", "muon")):
        return None
    keys = keys_of(OPTIMIZERS[name])
    if any(value != _FIXED.get(key, 0) for key, value in options.items() if key not in keys):
        return None
    return {"name": name} | {key: value for key, value in options.items() if key in keys}


def _unseen(
    model: nn.Module, data: Data, threat: Threat, objective: Objective, optimizer: Optimizer
) -> Iterator[str]:
    """Yield what shapes the training and leaves no trace in the tables."""
    if threat.rules:
        yield "a threat with rules for its columns"
    elif threat.scale != dataclasses.replace(threat, scale=data.scale).scale:
        yield "a threat whose scale is not the data's"
    if threat.box != data.box and _box(threat, data) is None:
        yield "a box that varies within a channel"
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if any(id(each) not in trained or not each.requires_grad for each in model.parameters()):
        yield "frozen parameters"
    if not type(optimizer).__module__.startswith(("torch.optim.", "margrave.")):
        yield "an optimizer class of your own"
    if any(
        toml_values(group.get(key, usual)) != toml_values(usual)
        for group in optimizer.param_groups
        for key, usual in optimizer.defaults.items()
    ):
        yield "parameter groups with options of their own"
    for part in (*objective.terms.values(), objective.adversary):
        if dataclasses.is_dataclass(part):
            yield from _lost_nones(type(part), _fields(part))
    if (blueprint := getattr(model, "blueprint", None)) and blueprint["options"]:
        yield from _lost_nones(ARCHITECTURES[blueprint["name"]], blueprint["options"])


def _lost_nones(definition: Callable[..., Any], options: Mapping[str, Any]) -> Iterator[str]:
    """TOML has no None, and a key that is left out takes its default."""
    for key, parameter in inspect.signature(definition).parameters.items():
        if key in options and options[key] is None and parameter.default is not None:
            yield f"{key}=None in {definition.__name__}"


def _box(threat: Threat, data: Data) -> Any:
    """Return the value of threat.box; None if the data's own box holds, or no value can say it."""
    if threat.box == data.box:
        return None
    if threat.box is None:
        return "none"
    ends = []
    for end in threat.box:
        channels = torch.tensor(end, dtype=torch.float64).expand(data.input_shape)
        rows = channels.reshape(len(channels), -1)
        if (rows != rows[:, :1]).any():
            return None
        ends.append(end if isinstance(end, float) else rows[:, 0].tolist())
    return ends


def _described(part: Any, registry: Registry[Any]) -> Tables:
    name = registry.name_of(type(part)) or getattr(part, "__name__", type(part).__name__)
    return {"name": name} | _fields(part)


def _fields(part: Any) -> Tables:
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    return {each.name: getattr(part, each.name) for each in fields if each.init}


def toml_values(value: Any) -> Any:
    """Drop what is None, and stand a type's name in for a value that TOML cannot hold."""
    if isinstance(value, dict):
        return {str(key): toml_values(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [toml_values(item) for item in value]
    return value if isinstance(value, str | int | float) else type(value).__name__
