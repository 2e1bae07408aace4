"""The recipe.toml of a run from Python trains the same, or says why it cannot."""

import tomllib

import pytest
import torch
from torch import nn, optim

import margrave as mg
from margrave.core.errors import InputError
from margrave.optim.standard import nadam
from margrave.recipes.describing import comparable, describe
from margrave.recipes.reading import checked_recipe, read_recipe
from margrave.runs.training import train_recipe

SETTINGS = {"epochs": 1, "batch_size": 16, "limit": 64, "select": "last"}
THREAT = mg.Threat("l2", 0.25)
FIT = mg.objectives.Objective([mg.objectives.Fit()])


@pytest.fixture(scope="module")
def data():
    return mg.load_data("digits")


def mlp():
    torch.manual_seed(0)
    return mg.models.mlp((1, 8, 8), 10, widths=[16])


@pytest.mark.parametrize(
    ("optimizer_of", "threat"),
    [
        (lambda model: None, THREAT),
        (lambda model: None, mg.Threat("linf", 0.1, box=None)),
        (lambda model: None, mg.Threat("linf", 0.1, box=(0, 1.05))),
        (lambda model: optim.Adam(model.parameters()), THREAT),
        (lambda model: optim.AdamW(model.parameters(), weight_decay=0.5), THREAT),
        (lambda model: optim.SGD(model.parameters(), 0.1), THREAT),
        (lambda model: nadam(model, lr=0.01, lookahead=2), THREAT),
        (lambda model: mg.optim.CondLR(mg.layers.to_low_rank(model), centre="mean"), THREAT),
    ],
)
def test_the_stored_recipe_trains_the_same_weights(data, tmp_path, optimizer_of, threat):
    model = mlp()
    mg.train(model, data, threat, optimizer=optimizer_of(model), out=tmp_path / "a", **SETTINGS)
    train_recipe(read_recipe(tmp_path / "a/recipe.toml"), tmp_path / "b")
    torch.testing.assert_close(mg.load(tmp_path / "b").state_dict(), model.state_dict())


def groups(model):
    first, *rest = model.parameters()
    return optim.SGD([{"params": [first], "lr": 0.5}, {"params": rest}], 0.1)


@pytest.mark.parametrize(
    ("optimizer_of", "cause"),
    [
        (lambda model: optim.RMSprop(model.parameters()), "RMSprop"),
        (lambda model: optim.Adam(model.parameters(), weight_decay=0.1), "Adam with these"),
        (lambda model: optim.AdamW(model.parameters(), amsgrad=True), "AdamW with these"),
        (lambda model: optim.SGD(model.parameters(), 0.1, 0.9, dampening=0.5), "SGD with these"),
        (lambda model: optim.SGD(list(model.parameters())[1:], 0.1), "frozen"),
        (groups, "parameter groups"),
    ],
)
def test_an_optimizer_that_no_recipe_can_name_is_the_stated_cause(data, optimizer_of, cause):
    model = mlp()
    with pytest.raises(InputError, match=f"from Python.*{cause}"):
        checked_recipe(describe(model, data, THREAT, FIT, optimizer_of(model)))


def test_every_part_that_no_recipe_can_name_is_listed(data, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    objective = mg.objectives.Objective([mg.objectives.IAD(teacher=mlp())], mg.attacks.PGD(steps=1))
    threat = mg.Threat("l2", 0.25, scale=2.0)
    mg.train(model, tuple(data.train), threat, objective=objective, out=tmp_path, **SETTINGS)
    with pytest.raises(InputError, match=r"from Python.*scale.*tensors.*Sequential.*iad"):
        read_recipe(tmp_path / "recipe.toml")


def test_a_description_by_the_first_release_reads_and_compares_as_todays(data):
    model = mlp()
    now = describe(model, data, mg.Threat("l2", 1, box=None), FIT, optim.AdamW(model.parameters()))
    now["train"] = {"checkpoint_seconds": 60.0}
    old = now | tomllib.loads("""
        threat = { norm = "l2", radius = 1.0 }
        [optimizer]
        name = "AdamW"
        lr = 0.001
        betas = [0.9, 0.999]
        eps = 1e-08
        weight_decay = 0.01
        amsgrad = false
        maximize = false
        capturable = false
        differentiable = false
        fused = true
        decoupled_weight_decay = true
    """)
    before, after = comparable(old, now)
    assert before == after
    assert checked_recipe(before).optimizer.name == "adam"
    old["optimizer"]["lr"] = 0.5
    assert comparable(old, now)[0] != after


def test_a_run_from_before_a_terms_later_keys_resumes_at_their_defaults():
    def described(**keys):
        return {"objective": {"terms": {"robust": {"name": "mtl_ibp", "alpha": 0.5, **keys}}}}

    before, now = comparable(described(), described(bounded_share=1.0, statistics="clean"))
    assert before == now
    before, now = comparable(described(), described(bounded_share=0.5, statistics="clean"))
    assert before != now
