"""A recipe for a trained model that comes without one, sized by its cost and the hardware."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from margrave.core.evaluation import judging, to_model
from margrave.core.progress import note
from margrave.data.split import Data
from margrave.layers.attention import survey
from margrave.layers.base import Constrained
from margrave.models.tuning.sources import can_denoise
from margrave.recipes.building import build_threat, threat_words
from margrave.recipes.choosing import MOST_EPOCHS, Tables
from margrave.recipes.overrides import UNSET, flattened, overridden
from margrave.recipes.reading import checked_recipe, terms_of
from margrave.recipes.schema import Recipe
from margrave.recipes.smoothing import chosen_sigma
from margrave.smoothing.noise import auto_sigma

# The operations of all of a training's forward passes. They stand in for minutes, which would
# not repeat.
BUDGETS = {"cpu": 2e13, "accelerator": 4e15}
# Where the budget allows, a training takes this many steps, and at least this many epochs.
STEPS, EPOCHS = 400, 10
# With fewer training examples a network soon learns them by heart.
FEW = 5000
ATTACK_STEPS = 10
AUTO_SIGMA = ("smoothing.sigma", "auto")


def without_own_model(values: Mapping[str, Any]) -> Tables:
    """Return a recipe's tables without the model that --model replaces."""
    own = [key for key in flattened(values) if key.startswith("model.") or key == "train.init"]
    replaced = [key for key in own if not key.startswith("model.low_rank")]
    if replaced:
        note("--model takes the place of the recipe's own model. Its other settings stay.")
    return overridden(values, {".".join(key.split(".")[:2]): UNSET for key in replaced})


def working_size(data: Data, device: torch.device) -> int | None:
    """Suggest a side below the usual 224 for a CPU: thrice the images' own, from 64 to 128."""
    if device.type != "cpu" or len(data.input_shape) != 3:
        return None
    return min(max(32 * math.ceil(3 * max(data.input_shape[1:]) / 32), 64), 128)


def choose_fine_tuning(
    usual: Tables, data: Data, model: nn.Module, given: Mapping[str, Any], device: torch.device
) -> tuple[Tables, str]:
    """Return a recipe's tables, with ``given`` applied, and a sentence on what will run.

    ``usual`` is the recipe that a new model would get, of which the data and the threat stay.
    """
    flat = {key: value for key, value in flattened(given).items() if value != UNSET}
    is_lipschitz = any(isinstance(each, Constrained) for each in model.modules())
    tables = {key: usual[key] for key in ("version", "data", "threat")} | {
        "objective": {"terms": _terms(flat)},
        "optimizer": _optimizer(model, flat.get("optimizer.name", "adam"), is_lipschitz),
        "train": {
            "batch_size": 32 if len(data.train) < FEW else 128,
            "select": "last",
            "attacked_examples": 100,
        },
    }
    takes = getattr(model, "takes", data.input_shape)
    if getattr(model, "blueprint", {}).get("source", {}).get("kind") == "huggingface":
        tables["pretrained"] = {"size": takes[1]} if takes[1] == takes[2] else {}
    recipe = checked_recipe(tables, given)
    if len(data.train) < FEW and can_denoise(model, data) and chosen_sigma(recipe.smoothing, None):
        given = _for_few_noisy_images(recipe, data, flat) | {
            key: value for key, value in given.items() if (key, value) != AUTO_SIGMA
        }
        recipe = checked_recipe(tables, given)
    count = min(recipe.train.limit or len(data.train), len(data.train))
    budget = BUDGETS["cpu" if device.type == "cpu" else "accelerator"]
    affordable = budget / (_operations(model, data) * _passes(recipe, is_lipschitz) * count)
    wanted = max(EPOCHS, STEPS / math.ceil(count / recipe.train.batch_size))
    tables["train"]["epochs"] = max(1, round(min(affordable, wanted, MOST_EPOCHS)))
    tables = overridden(tables, given)
    return tables, _sentence(checked_recipe(tables), data, count, takes, device, is_lipschitz)


def _for_few_noisy_images(recipe: Recipe, data: Data, flat: Mapping[str, Any]) -> Tables:
    """Keep what the model knows: few images cannot teach it to see through much noise."""
    threat, sigma = build_threat(recipe, data), chosen_sigma(recipe.smoothing, None)
    sigma = auto_sigma(threat, data.input_shape, 0.5) if sigma == "auto" else sigma
    keys: Tables = {"smoothing.sigma": sigma, "data.augment.crop": min(data.input_shape[1:]) // 16}
    if threat.scale is None:
        keys["pretrained.denoise"] = sigma
    if not any(key.startswith(("objective.terms.", "objective.adversary.")) for key in flat):
        keys["objective.terms"] = {"fit": {}, "consistency": {"weight": 1.0, "entropy": 0.0}}
    return keys


def _terms(flat: Mapping[str, Any]) -> Tables:
    """Leave the default objective, unless the user names terms: they then join cross-entropy."""
    named = {key.split(".")[2] for key in flat if key.startswith("objective.terms.")}
    if not named:
        return {}
    has_adversary = any(key.startswith("objective.adversary.") for key in flat)
    # Other terms make their own use of an adversary.
    return {"fit": {"on": "adversarial"} if has_adversary and named <= {"fit", "spectral"} else {}}


def _optimizer(model: nn.Module, name: str, is_lipschitz: bool) -> Tables:
    """Attention forgets at the higher rates, and so do deep networks without normalisation."""
    if name not in ("adam", "nadam"):
        return {"lr": 0.01} if name == "sgd" else {}
    if any(survey(model)):
        return {"lr": 1e-4}
    if is_lipschitz or sum(each.numel() for each in model.parameters()) < 10**6:
        return {"lr": 1e-3}
    return {"lr": 3e-4 if any(isinstance(m, nn.BatchNorm2d) for m in model.modules()) else 1e-4}


def _operations(model: nn.Module, data: Data) -> int:
    inputs = to_model(data.train.batch(slice(2))[0], model)
    with judging(model), torch.no_grad():
        # Constrained weights are built once for a batch, so the first pass does not count. It is
        # watched all the same, because a BRO layer builds other weights when it is not.
        for _ in range(2):
            with FlopCounterMode(display=False) as counter:
                model(inputs)
    return max(1, counter.get_total_flops() // len(inputs))


def _passes(recipe: Recipe, is_lipschitz: bool) -> int:
    """Estimate how often a step runs the model on each example."""
    if adversary := recipe.objective.adversary:
        return 1 + int(adversary.options.get("steps", ATTACK_STEPS))
    is_plain = recipe.objective.terms or is_lipschitz or chosen_sigma(recipe.smoothing, None)
    return 2 if is_plain else 1 + ATTACK_STEPS


def _sentence(
    recipe: Recipe,
    data: Data,
    count: int,
    takes: tuple[int, ...],
    device: torch.device,
    is_lipschitz: bool,
) -> str:
    train, optimizer = recipe.train, recipe.optimizer
    terms = " + ".join(name for _, name, _ in terms_of(recipe))
    loss = "its default loss" if is_lipschitz else "adversarial training"
    loss = "the consistency loss" if chosen_sigma(recipe.smoothing, None) else loss
    loss = "adversarial training" if recipe.objective.adversary else loss
    rate = f" at the rate {optimizer.options['lr']}" if "lr" in optimizer.options else ""
    crop, denoise = recipe.data.augment.crop, recipe.pretrained and recipe.pretrained.denoise
    extras = f"shifts of up to {crop} pixels, " * bool(crop) + "a denoising filter, " * bool(
        denoise
    )
    return (
        f"Picked for fine-tuning on {count:,} examples in {len(data.classes):,} classes, on "
        f"{device}: the working size {'×'.join(map(str, takes))}, {extras}"
        f"{f'the {terms} loss' if terms else loss}, {optimizer.name}{rate}, "
        f"{train.epochs} epoch{'s' * (train.epochs > 1)} in batches of {train.batch_size}, and "
        f"{threat_words(recipe, data)}."
    )
