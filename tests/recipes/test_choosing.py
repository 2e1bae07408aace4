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


@pytest.mark.parametrize(
    ("columns", "said"),
    [("01", "in each column's own unit."), ("0", "own unit, or else training-set standard")],
)
def test_the_announced_radius_names_the_units_that_the_user_gave(tmp_path, columns, said):
    units = {f"threat.scale.{column}": 300 for column in columns}
    assert said in choose_recipe(two_clouds(tmp_path, (2,), spread=1000), units)[1]


def test_data_with_nothing_to_learn_are_refused(tmp_path):
    with pytest.raises(InputError, match="two or more classes"):
        choose_recipe(two_clouds(tmp_path, (4,), spread=1, test=1))


@pytest.mark.parametrize(
    ("shape", "spread", "radius"),
    [((4,), np.array([1e-3, 1, 50, 1e4]), 0.1), ((3, 2, 6), 1, 2 / 255)],
)
def test_linf_picks_interval_training(tmp_path, shape, spread, radius):
    data = two_clouds(tmp_path, shape, spread=spread)
    values, sentence = choose_recipe(data, {"threat.norm": "linf", "train.epochs": 20})
    assert "ibp-net, the ibp + fit loss" in sentence
    model = mg.load(train_recipe(checked_recipe(values), tmp_path / "run").folder)
    threat = mg.Threat("linf", values["threat"]["radius"], box=data.box, scale=data.scale)
    assert threat.radius == pytest.approx(radius)
    assert mg.certify(model, data.test, threat, effort="quick").certified_accuracy == 1


@pytest.mark.parametrize(
    ("overrides", "model", "terms"),
    [
        ({"objective.terms.sabr.size": 0.2}, "ibp-net", ["sabr"]),
        ({"model.widths": [8], "objective.terms.fit.weight": 1}, "ibp-net", ["ibp", "fit"]),
        ({"model.dense_width": 8}, "bronet", ["logit_annealing"]),
        ({"model.name": "mlp", "objective.adversary.name": "pgd"}, "mlp", []),
    ],
)
def test_under_linf_the_users_own_model_and_loss_stand(tmp_path, overrides, model, terms):
    data = two_clouds(tmp_path, (4,), spread=1)
    recipe = checked_recipe(choose_recipe(data, {"threat.norm": "linf", **overrides})[0])
    assert (recipe.model.name, list(recipe.objective.terms)) == (model, terms)
    assert (recipe.objective.adversary is None) == (terms not in ([], ["sabr"]))
