"""Each setting is applied or refused, and a number may be a fraction wherever it stands."""

import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import margrave as mg
from margrave.cli.planning import overrides_of, plan_training
from margrave.core.errors import InputError, MargraveWarning
from margrave.core.numbers import parse_numbers
from margrave.recipes.building import build_model, build_objective, build_optimizer, build_threat
from margrave.recipes.overrides import overridden, parse_value
from margrave.recipes.reading import checked_recipe, read_recipe

SHORT = ("--set", "train.epochs=1", "--set", "train.limit=64")


@pytest.fixture
def images(tmp_path):
    """Floats from 0 to 255, which have no box of their own."""
    values = np.random.default_rng(0).uniform(0, 255, (40, 3, 8, 8)).astype("float32")
    np.savez(tmp_path / "images.npz", x=values, y=np.arange(40) % 2)
    return str(tmp_path / "images.npz")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0.5", 0.5),
        ("[0, 1/2]", [0, "1/2"]),
        ("[id,first name]", ["id", "first name"]),
        ("['a,b', c]", ["a,b", "c"]),
        ("{flip=true, noise=1/255}", {"flip": True, "noise": "1/255"}),
        ("[[.5,0.1]]", [[".5", 0.1]]),
        ("2024-10-01", "2024-10-01"),
        ("12 #2", "12 #2"),
        ("[unclosed", "[unclosed"),
    ],
)
def test_a_value_is_toml_or_else_text(text, value):
    assert parse_value(text) == value


def test_quotes_keep_a_dot_in_a_key():
    assert overridden({}, ['data.classes."v1.2"=b']) == {"data": {"classes": {"v1.2": "b"}}}


def test_a_fraction_stands_wherever_a_number_does_and_nowhere_else():
    sets = ["train.warmup=1/4", "train.schedule=[[1/2,1/10]]", "train.epochs=10/2"]
    sets += ["optimizer.lr=1/100", "optimizer.betas=[1/2,3/4]", "model.std=[1/255]"]
    sets += ["objective.terms.logit_annealing.offset=1/8", "data.augment.noise=1/16"]
    recipe = read_recipe("digits", [*sets, "data.source=2024/10", "threat.box=[-1/2,3/2]"])
    train = recipe.train
    assert (train.warmup, train.schedule, train.epochs) == (0.25, [(0.5, 0.1)], 5)
    assert (recipe.data.source, recipe.data.augment.noise) == ("2024/10", 1 / 16)
    data = mg.load_data("digits")
    model, threat = build_model(recipe, data, mg.load), build_threat(recipe, data)
    assert (model.blueprint["options"]["std"], threat.box) == ([1 / 255], (-0.5, 1.5))
    assert build_objective(recipe, model, threat, mg.load).terms["logit_annealing"].offset == 1 / 8
    settings = build_optimizer(recipe, model).defaults
    assert (settings["lr"], settings["betas"]) == (0.01, (0.5, 0.75))


def test_a_flags_list_of_numbers_takes_fractions():
    assert parse_numbers("[1/255, 1 / 4 0.5]", "--std") == [1 / 255, 0.25, 0.5]
    for text in ("", "1/0", "nan", "1/inf", "a,b"):
        with pytest.raises(InputError, match="--std"):
            parse_numbers(text, "--std")


@pytest.mark.parametrize(
    ("sets", "flags"),
    [
        (["threat.radius=2"], {"radius": "1"}),
        (["threat={radius=2}"], {"radius": "1"}),
        (["data.source=mnist"], {"data": "digits"}),
        (["certify.limit=4", "audit.limit=4"], {"limit": 9}),
        (["certify.limit=4"], {"limit": 9, "uses": ("certify.",)}),
    ],
)
def test_a_flag_that_a_set_would_silence_is_refused(sets, flags):
    with pytest.raises(InputError, match="disagree"):
        overrides_of(sets, **flags)


def test_a_set_may_repeat_or_refine_a_flag():
    given = overrides_of(["threat.radius=0.5", "audit.limit=4"], radius="1/2", limit=9)
    assert given == {"threat.radius": 0.5, "certify.limit": 9, "audit.limit": 4}
    whole = overridden({}, overrides_of(["threat={radius=2}"], norm="linf"))
    assert whole == {"threat": {"norm": "linf", "radius": 2}}


def test_the_last_set_counts_and_says_so():
    with pytest.warns(MargraveWarning, match="train.epochs has no effect"):
        assert overrides_of(["train.epochs=1", "train.epochs=2"]) == {"train.epochs": 2}


def test_a_key_that_the_command_does_not_use_is_refused():
    with pytest.raises(InputError, match=r"audit\.limit"):
        overrides_of(["audit.limit=4"], uses=("data.", "certify."))


@pytest.mark.parametrize(
    "sets",
    [
        ["train.schedule=constant", "train.final_lr=0.1"],
        ["model.stem=none", "model.width=8"],
        ["data.augment.flp=unset"],
    ],
)
def test_a_setting_with_nothing_to_act_on_is_named(sets):
    with pytest.warns(MargraveWarning, match=f"{sets[-1].partition('=')[0]}.* has no effect"):
        plan_training("digits", overrides_of(sets))


def test_power_iterations_reach_the_default_objective():
    recipe = read_recipe("digits", ["objective.terms=unset", "objective.power_iterations=7"])
    model = mg.models.bronet((1, 8, 8), 10, stem="none", dense_width=4)
    assert build_objective(recipe, model, mg.Threat("l2", 1), mg.load).power_iterations == 7


def test_model_keys_beside_init_must_describe_its_model(margrave):
    small = ("--set", "model.stem=none", "--set", "model.dense_width=8")
    margrave("train", *SHORT, *small, "--out", "first")
    onward = ("train", *SHORT, "--set", "train.init=first")
    for key, value in (("model.dense_width", 64), ("model.name", "mlp")):
        error = margrave(*onward, "--set", f"{key}={value}", code=2).error
        assert f"{key} cannot be set beside train.init" in error
    margrave(*onward, *small, "--out", "second")
    assert mg.load("second").blueprint["options"]["dense_width"] == 8

    stored = tomllib.loads(Path("second/recipe.toml").read_text())
    Path("mine.toml").write_text(tomli_w.dumps(overridden(stored, {"model.dense_width": 64})))
    with pytest.warns(MargraveWarning, match="model.dense_width has no effect"):
        plan_training("mine.toml", {})


def test_a_recipes_options_leave_with_the_part_that_they_belong_to():
    with pytest.warns(MargraveWarning, match="optimizer.lookahead"):
        recipe = read_recipe("cifar10-bronet", ["model.name=mlp", "optimizer.name=sgd"])
    assert (recipe.model.options, recipe.optimizer.options["lr"]) == ({}, 1e-3)
    with pytest.raises(InputError, match="'size'"):
        read_recipe("digits", ["model.name=mlp", "model.size=large"])


@pytest.mark.parametrize(
    ("sets", "said"),
    [
        (["model.name=lenet5"], "the model lenet5, the Logit Annealing loss, adam"),
        (["model.name=liresnet", "optimizer.name=sgd"], "liresnet, the Logit Annealing loss, sgd"),
        (["model.name=vit", "model.width=8", "model.heads=2"], "vit, adversarial training"),
    ],
)
def test_the_picked_line_tells_what_runs(margrave, images, sets, said):
    flags = [word for each in sets for word in ("--set", each)]
    flags += ["--norm", "linf", "--radius", 8, "--out", "run"]
    error = margrave("train", "--data", images, *SHORT, *flags).error
    assert said in error
    assert "1 epoch, and the linf radius 8 in raw" in error
    assert f"model.name={mg.load('run').blueprint['name']}" in sets


def threat_with(box, source):
    recipe = read_recipe("digits", [f"threat.box={box}"])
    assert checked_recipe(tomllib.loads(tomli_w.dumps(recipe.values()))) == recipe
    return build_threat(recipe, mg.load_data(source))


def test_the_user_sets_or_removes_the_box(images):
    assert threat_with("[0,255]", images).box == (0, 255)
    assert threat_with("[0,inf]", "digits").box == (0, math.inf)
    assert threat_with("none", "digits").box is None
    by_channel = threat_with("[0,[255,256,257]]", images)
    assert by_channel.box == (0, (((255,),), ((256,),), ((257,),)))
    assert "box" not in read_recipe("digits").values()["threat"]


@pytest.mark.parametrize(
    ("box", "on_digits", "cause"),
    [
        ("[0,1]", False, "holds the value"),
        ("[0,[255,100,255]]", False, "holds the value"),
        ("[0,[255,255]]", False, "2 numbers for 3 channels"),
        ("[0,255]", True, "read as 0 to 1"),
        ("[1,0]", True, "low ≤ high"),
        ("255", True, r"\[low, high\]"),
    ],
)
def test_a_box_that_does_not_fit_is_refused(images, box, on_digits, cause):
    with pytest.raises(InputError, match=f"threat.box.*{cause}"):
        threat_with(box, "digits" if on_digits else images)
