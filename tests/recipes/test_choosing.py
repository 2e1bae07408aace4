import numpy as np
import pytest
import torch

import margrave as mg
from margrave.core.errors import InputError
from margrave.recipes.choosing import choose_recipe
from margrave.recipes.reading import checked_recipe
from margrave.runs.training import train_recipe


def two_clouds(folder, shape, *, spread, **options):
    """Two classes far apart; a ``spread`` of 1 keeps the values in [0, 1]."""
    labels = np.arange(80) % 2
    noise = np.random.default_rng(0).uniform(0, 0.2, (80, *shape))
    np.savez(folder / "data.npz", x=(noise.T + 0.8 * labels).T * spread, y=labels)
    return mg.load_data(folder / "data.npz", **options)


@pytest.mark.parametrize(
    ("shape", "spread", "units", "said"),
    [
        ((4,), np.array([1e-3, 1, 50, 1e4]), None, "0.5 in training-set standard deviations"),
        ((4,), 1000, "raw", "in raw input units"),
        ((3, 50), 7, None, "examples with 3×50 features"),
        ((1, 5, 9), 1, None, "radius 0.5 in raw"),
        ((3, 21, 34), 1, None, "radius 0.1412 in raw"),
        ((2, 6, 6), 255, None, "images of 2×6×6"),
    ],
)
def test_the_chosen_recipe_learns_an_easy_problem(tmp_path, shape, spread, units, said):
    data = two_clouds(tmp_path, shape, spread=spread, units=units)
    values, sentence = choose_recipe(data)
    assert said in sentence
    recipe = checked_recipe(values, {"train.epochs": 15})
    model = mg.load(train_recipe(recipe, tmp_path / "run").folder)
    with torch.no_grad():
        assert torch.equal(model(data.test.inputs).argmax(1), data.test.labels)
    if len(shape) == 1:
        threat = mg.Threat("l2", recipe.threat.radius, box=data.box, scale=data.scale)
        assert mg.certify(model, data.test, threat, effort="quick").certified_accuracy == 1


def test_data_with_nothing_to_learn_are_refused(tmp_path):
    with pytest.raises(InputError, match="two or more classes"):
        choose_recipe(two_clouds(tmp_path, (4,), spread=1, test=1))
