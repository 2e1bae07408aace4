"""A recipe for data that come without one: a small BRONet, sized by what the data are."""

import math
from typing import Any

from margrave.core.errors import InputError
from margrave.core.threat import unit_name
from margrave.data.loading import moments
from margrave.data.split import Data
from margrave.recipes.schema import VERSION

SURVEYED_EXAMPLES = 5000
# With fewer validation examples, picking the best epoch picks mostly noise.
ENOUGH_TO_SELECT = 500
MOST_EPOCHS = 100

Tables = dict[str, Any]


def choose_recipe(data: Data) -> tuple[Tables, str]:
    """Return a recipe's tables and a sentence on what was picked. Only training data count."""
    if len(data.train.labels.unique()) < 2:
        raise InputError(
            f"Training needs examples of two or more classes; {data.source} has fewer."
        )
    is_image = len(data.input_shape) == 3 and min(data.input_shape[1:]) > 1
    model, radius, loss = _for_images(data) if is_image else _for_features(data)
    train = _schedule(data, *((1500, 10) if is_image else (400, 5)))
    tables = {
        "version": VERSION,
        "data": {"source": data.source, **(data.options or {})},
        "model": {"name": "bronet", **model},
        "threat": {"norm": "l2", "radius": radius},
        "objective": {"terms": {"logit_annealing": {"margin": "fixed", **loss}}},
        "optimizer": {"name": "adam", "lr": 0.005},
        "train": train,
    }
    shape = "×".join(map(str, data.input_shape))
    inputs = f"images of {shape}" if is_image else f"examples with {shape} features"
    return tables, (
        f"Picked for {len(data.train):,} training {inputs} in {len(data.classes):,} classes: a "
        f"small {'convolutional' if is_image else 'dense'} BRONet, the Logit Annealing loss, "
        f"{train['epochs']} epochs, and the l2 radius {radius:.4g} in {unit_name(data.scale)}."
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
