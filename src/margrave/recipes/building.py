"""From a recipe to the objects that it describes."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from margrave.attacks.base import ATTACKS, Attack, check_support
from margrave.core.errors import InputError
from margrave.data.loading import load_data
from margrave.data.split import Data
from margrave.layers.low_rank.convert import to_low_rank
from margrave.models.registry import ARCHITECTURES
from margrave.objectives.objective import Objective, default_objective
from margrave.objectives.step import TERMS
from margrave.optim.registry import OPTIMIZERS
from margrave.recipes.boxes import with_box
from margrave.recipes.reading import terms_of
from margrave.recipes.rules import with_rules
from margrave.recipes.schema import AuditTable, Recipe
from margrave.recipes.smoothing import smoothing_for
from margrave.threats.threat import Threat, units_of

Loader = Callable[[str], nn.Module]


def build_data(recipe: Recipe) -> Data:
    return load_data(recipe.data.source, **recipe.data.options)


def build_threat(recipe: Recipe, data: Data) -> Threat:
    threat = with_box(_threat_with_rules(recipe, data), recipe.threat.box, data)
    threat.check_shape(data.input_shape)
    return threat


def threat_words(recipe: Recipe, data: Data) -> str:
    """Name the recipe's threat: "the l2 radius 0.5 in raw input units"."""
    threat = _threat_with_rules(recipe, data)
    return f"the {threat.norm} radius {threat.radius:.4g} in {units_of(threat, 'training')}"


def _threat_with_rules(recipe: Recipe, data: Data) -> Threat:
    threat = Threat(recipe.threat.norm, recipe.threat.radius, box=data.box, scale=data.scale)
    return with_rules(threat, recipe.threat, data.input_shape, data.columns)


def build_model(
    recipe: Recipe, data: Data, load_run: Loader, pretrained: nn.Module | None = None
) -> nn.Module:
    table = recipe.model
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(recipe.train.seed)
        if pretrained is not None:
            model = pretrained
        elif recipe.train.init:
            model = load_run(recipe.train.init)
        else:
            model = ARCHITECTURES[table.name](data.input_shape, len(data.classes), **table.options)
        if table.low_rank is not None and "low_rank" not in getattr(model, "blueprint", {}):
            to_low_rank(model, **table.low_rank)
    return model


def build_sigma(recipe: Recipe, data: Data) -> float | None:
    """Return the size of the noise to train with, if the recipe asks for smoothing."""
    smoothing = smoothing_for(recipe.smoothing, build_threat(recipe, data), data.input_shape)
    return smoothing.sigma if smoothing else None


def build_objective(
    recipe: Recipe, model: nn.Module, threat: Threat, load_run: Loader, sigma: float | None = None
) -> Objective:
    terms = {}
    for label, name, options in terms_of(recipe):
        if "teacher" in options:
            options["teacher"] = load_run(str(options["teacher"]))
        terms[label] = TERMS.build(name, **options)
    table = recipe.objective
    named = table.adversary
    adversary = ATTACKS.build(named.name, **named.options) if named else None
    if not terms and adversary:
        terms["fit"] = TERMS.build("fit", on="adversarial")
    if not terms and sigma:
        terms = {name: TERMS.build(name) for name in ("fit", "consistency")}
    if not terms:
        usual = default_objective(model, threat)
        terms, adversary = usual.terms, usual.adversary
    return Objective(terms, adversary, power_iterations=table.power_iterations, sigma=sigma)


def build_attacks(table: AuditTable, threat: Threat, sigma: float | None = None) -> list[Attack]:
    """Return the attacks that join an audit's own, each as it is set by default."""
    if table.attacks and sigma:
        raise InputError("audit.attacks cannot join the audit of a smoothed classifier.")
    attacks = [ATTACKS.build(name) for name in table.attacks or ()]
    for attack in attacks:
        check_support(attack, threat)
    return attacks


def build_optimizer(recipe: Recipe, model: nn.Module) -> Optimizer:
    try:
        return OPTIMIZERS.build(recipe.optimizer.name, model, **recipe.optimizer.options)
    except ValueError as error:
        raise InputError(f"[optimizer] {error}") from error
