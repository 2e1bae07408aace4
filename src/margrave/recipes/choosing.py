"""A recipe for data that come without one: for l2 a small BRONet, sized by what the data are."""

import math
from collections.abc import Mapping
from typing import Any

from margrave.core.baselines import has_rare_class
from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.data.loading import are_signals, moments, recipe_options
from margrave.data.split import Data
from margrave.recipes.building import threat_words
from margrave.recipes.choosing_intervals import LENGTH, for_intervals, wants_intervals
from margrave.recipes.overrides import UNSET, covers, flattened, overridden
from margrave.recipes.reading import checked_recipe, foreign_options, terms_of
from margrave.recipes.schema import VERSION, Recipe
from margrave.recipes.smoothing import chosen_sigma
from margrave.threats.kind import KINDS, Kind, Provable
from margrave.threats.l2 import L2
from margrave.threats.linf import Linf

SURVEYED_EXAMPLES = 5000
# With fewer validation examples, picking the best epoch picks mostly noise.
ENOUGH_TO_SELECT, ENOUGH_OF_EACH_CLASS = 500, 30
MOST_EPOCHS = 100
# A business table with more training rows than this trains at a share of the threat's radius.
FULL_RADIUS_ROWS = 3000
# The picked loss pays for margins with a Lipschitz estimate. That suits these architectures; one
# with attention has no estimate, and one with batch normalisation a useless one.
_TRAINED_FOR_MARGINS = (
    *("bronet", "bronet1d", "liresnet", "lipconvnet", "lipnext", "mlp", "convnet"),
    *("small-cnn", "lenet5", "4c3f", "6c2f", "8c2f"),
)

Tables = dict[str, Any]


def choose_recipe(
    data: Data, overrides: Mapping[str, Any] | None = None, start: str | None = None
) -> tuple[Tables, str]:
    """Return a recipe's tables, with ``overrides`` applied, and a sentence on what will run.

    Only training data count. ``start`` is the architecture of the run that train.init names.
    """
    if len(data.train.labels.unique()) < 2:
        raise InputError(
            f"Training needs examples of two or more classes; {data.source} has fewer."
        )
    is_image = len(data.input_shape) == 3 and min(data.input_shape[1:]) > 1
    model, radius, loss = _for_images(data) if is_image else _for_features(data)
    is_signal = are_signals(data.options)
    model = _for_signals(data, model) if is_signal else model
    train = _schedule(data, *((1500, 10) if is_image or is_signal else (400, 5)))
    tables: Tables = {
        "version": VERSION,
        "data": {"source": data.source, **recipe_options(data)},
        "model": {"name": "bronet", **model},
        "threat": {"norm": "l2", "radius": radius},
        "objective": {"terms": {"logit_annealing": {"margin": "fixed", **loss}}},
        "optimizer": {"name": "adam", "lr": 0.005},
        "train": train,
    }
    has_rare = has_rare_class(data.train.labels.bincount().tolist())
    if data.columns and (has_rare or any(each.categories for each in data.columns)):
        _for_business_tables(tables, data)
    if data.columns and all(column.categories for column in data.columns):
        tables["threat"]["categories"] = 1  # Nothing else could change.
    given = dict(overrides or {})
    if not start and wants_intervals(flat := flattened(given)):
        tables = for_intervals(tables | {"train": _schedule(data, *LENGTH)}, data, flat, is_image)
    if has_rare:
        tables["train"]["balance"] = True
    if kind := _other_kind(flattened(given).get("threat.norm")):
        tables["threat"]["radius"] = kind.usual_radius(data.input_shape) or radius
    dropped = _unsuited(tables, given, start)
    tables = overridden(overridden(tables, dict.fromkeys(dropped, UNSET)), given)
    return tables, _sentence(checked_recipe(tables), data, is_image)


def for_other_threat(recipe: Recipe, given: Mapping[str, Any], shape: tuple[int, ...]) -> Tables:
    """Return the overrides that a named recipe needs, where the user gives it another threat.

    Its radius would count in other units, and nothing bounds some threats for its loss.
    """
    flat, needed = flattened(given), dict[str, Any]()
    if (kind := _other_kind(flat.get("threat.norm"))) is None:
        return needed
    if "threat.radius" not in flat and (radius := kind.usual_radius(shape)):
        needed["threat.radius"] = radius
        note(f"Took the usual {recipe.threat.norm} radius, {radius:g}. --radius sets another.")
    names_terms = any(covers("objective.terms", key) for key in flat)
    has_own_adversary = recipe.objective.adversary and "objective.adversary.name" not in flat
    if not (isinstance(kind, Provable) or names_terms or has_own_adversary):
        needed["objective.terms"] = UNSET
        note(f"Adversarial training against {recipe.threat.norm} replaces the recipe's own loss.")
    return needed


def _other_kind(norm: object) -> Kind | None:
    """Return the kind of a threat that neither margins nor intervals are picked for."""
    kind = KINDS[str(norm)]() if norm in KINDS.names() else None
    return None if isinstance(kind, L2 | Linf) else kind


def _unsuited(tables: Tables, given: Mapping[str, Any], start: str | None) -> list[str]:
    """Return the keys that were picked for a part which the user replaces."""
    flat, keys = flattened(given), foreign_options(tables, given)
    if flat.get("optimizer.name", "adam") != "adam":
        keys.append("optimizer.lr")
    has_terms = any(key.startswith("objective.terms.") for key in flat)
    has_adversary = any(key.startswith("objective.adversary.") for key in flat)
    margins_fail = (start or flat.get("model.name", "bronet")) not in _TRAINED_FOR_MARGINS
    margins_fail |= _other_kind(flat.get("threat.norm")) is not None
    if (margins_fail or has_adversary) and not has_terms:
        keys.append("objective.terms")
    paces_itself = any(key.startswith(("train.ramp", "smoothing.")) for key in flat)
    if margins_fail or has_adversary or has_terms or paces_itself:
        keys.append("train.radius_schedule")
    return keys


def _sentence(recipe: Recipe, data: Data, is_image: bool) -> str:
    shape = "×".join(map(str, data.input_shape))
    inputs = f"images of {shape}" if is_image else f"examples with {shape} features"
    inputs = f"signals of {shape}" if are_signals(data.options) else inputs
    model, threat, epochs = recipe.model, recipe.threat, recipe.train.epochs
    if recipe.train.init:
        network = f"the model of {recipe.train.init}"
    elif model.name == "bronet":
        is_dense = len(data.input_shape) != 3 or model.options.get("stem") == "none"
        size = model.options.get("size", "tiny")
        network = f"a {size} {'dense' if is_dense else 'convolutional'} BRONet"
    else:
        network = f"the model {model.name}"
    terms = [name for _, name, _ in terms_of(recipe)]
    if terms:
        loss = f"the {' + '.join(terms).replace('logit_annealing', 'Logit Annealing')} loss"
    else:
        has_no_margins = model.name not in _TRAINED_FOR_MARGINS or _other_kind(threat.norm)
        is_attacked = has_no_margins or recipe.objective.adversary
        loss = "adversarial training" if is_attacked else "its default loss"
        if chosen_sigma(recipe.smoothing, None) and not recipe.objective.adversary:
            loss = "the consistency loss"
    count = min(recipe.train.limit or len(data.train), len(data.train))
    return (
        f"Picked for {count:,} training {inputs} in {len(data.classes):,} classes: {network}, "
        f"{loss}, {recipe.optimizer.name}, {epochs} epoch{'s' * (epochs > 1)}, and "
        f"{threat_words(recipe, data)}.{_on_balance(data) if recipe.train.balance else ''}"
    )


def _on_balance(data: Data) -> str:
    labels, sizes = data.train.labels.unique(return_counts=True)
    name, share = data.classes[int(labels[sizes.argmin()])], int(sizes.min()) / len(data.train)
    return (
        f" The class {name!r} has {share:.1%} of the examples, so training weighs the classes "
        "equally; train.balance=false turns that off."
    )


def _for_features(data: Data) -> tuple[Tables, float, Tables]:
    """Standardise by the threat's own units, in which the network is then 1-Lipschitz."""
    mean, deviation = moments(data.train.subset(slice(SURVEYED_EXAMPLES)))
    features = math.prod(data.input_shape)
    std: float | list[float]
    if data.scale is not None and len(data.input_shape) == 1:
        std, radius = data.scale.tolist(), 0.5
    else:
        varying = deviation[deviation > 0]
        std = typical = _rounded(float(varying.median())) if len(varying) else 1.0
        radius = 0.5 if data.scale is not None else typical / 2
    model = {
        "stem": "none",
        "dense_width": 64 if max(features, len(data.classes)) <= 64 else 256,
        "dense_depth": 2,
        "mean": mean.reshape(len(mean), -1).mean(1).tolist(),
        "std": std,
    }
    return model, radius, {"offset": 1.5, "temperature": 0.5, "annealing": 1.0}


def _for_signals(data: Data, dense: Tables) -> Tables:
    """Take the ``dense`` network's means and radius, and standardise each channel."""
    std = dense["std"] if data.scale is None else data.scale.flatten().tolist()
    return {"name": "bronet1d", "mean": dense["mean"], "std": std}


def _for_business_tables(tables: Tables, data: Data) -> None:
    """Put accuracy first. Margins guard a small table from overfitting, and cost a large one."""
    loss = {"offset": 0.0, "temperature": 0.25, "annealing": 0.0}
    tables["objective"]["terms"]["logit_annealing"] |= loss
    share = _rounded(min(1.0, max(0.25, (FULL_RADIUS_ROWS / len(data.train)) ** 0.7)))
    tables["train"]["radius_schedule"] = [[0.0, share]]
    # Categories make many features, but a network as wide as those memorises a rare class.
    tables["model"]["dense_width"] = 64 if len(data.classes) <= 64 else 256
    # No margin keeps a network from memorising rows by their frozen categories, so validation
    # picks the epoch, unless a class has so few rows there that it would pick by chance.
    fewest = data.validation.labels.bincount(minlength=len(data.classes)).min()
    select = "clean" if fewest >= ENOUGH_OF_EACH_CLASS else "last"
    tables["train"] |= {"select": select, "epochs": max(tables["train"]["epochs"], 8)}


def _for_images(data: Data) -> tuple[Tables, float, Tables]:
    """Use the customary radii of pixels in [0, 1], stretched for images in other units."""
    mean, deviation = moments(data.train.subset(slice(SURVEYED_EXAMPLES)))
    # Pixels in [0, 1] typically deviate by a quarter.
    span = 1.0 if data.box else _rounded(4 * float(deviation.mean())) or 1.0
    radius = span * (0.5 if data.input_shape[0] == 1 else 36 / 255)
    model = {"mean": [_rounded(each) for each in mean.mean((1, 2)).tolist()], "std": span}
    loss = {"offset": 0.25, "temperature": 0.2, "annealing": 1.0}
    return model, radius if data.scale is None else 0.5, loss


def _schedule(data: Data, steps: int, fewest_epochs: int) -> Tables:
    """Aim at ``steps`` optimizer steps, so that a small set is quick and a large one is seen."""
    count = len(data.train)
    batch_size = 64 if count < 10_000 else 256
    epochs = min(max(round(steps / math.ceil(count / batch_size)), fewest_epochs), MOST_EPOCHS)
    select = "auto" if len(data.validation) >= ENOUGH_TO_SELECT else "last"
    return {"epochs": epochs, "batch_size": batch_size, "select": select}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
