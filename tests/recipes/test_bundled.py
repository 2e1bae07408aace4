import math

import numpy as np
import pytest

from margrave.recipes.catalogue import bundled_recipes, bundled_sweeps, description
from margrave.recipes.grids import read_sweep
from margrave.recipes.reading import read_recipe
from margrave.runs.training import train_recipe


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_printed_recipe_reads_back_the_same(margrave, tmp_path, name):
    (tmp_path / "copy.toml").write_text(margrave("recipes", name).output, encoding="utf-8-sig")
    assert read_recipe(tmp_path / "copy.toml") == read_recipe(name)
    assert description(bundled_recipes()[name]) in margrave("recipes").output


@pytest.mark.parametrize("name", bundled_sweeps())
def test_a_sweeps_points_are_valid_and_distinct(name):
    points = read_sweep(name, [], 1, {})
    assert len({point.recipes[0].model_dump_json() for point in points}) == len(points) > 1


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("cifar10-bronet", 32),
        ("cifar100-bronet", 32),
        ("cifar10-bronet-generated", 32),
        ("tiny-imagenet-bronet", 64),
        ("imagenet-bronet", 224),
        ("cifar10-lipconvnet", 32),
    ],
)
def test_the_bro_papers_recipes_take_steps_at_a_small_width(tmp_path, name, side):
    pytest.importorskip("kornia")
    images = np.random.default_rng(0).integers(256, size=(12, 3, side, side), dtype=np.uint8)
    source = str(tmp_path / "images.npz")
    np.savez(source, x=images, y=np.arange(12) % 2)
    overrides = {"data.source": source, "model.width": 4, "train.epochs": 2, "train.batch_size": 8}
    if "bronet" in name:
        overrides["model.dense_width"] = 8
    if "generated" in name:
        overrides["data.generated.source"] = source
    history = train_recipe(read_recipe(name, overrides), None).history
    assert all(math.isfinite(row["loss"]) for row in history)
    assert history[0]["loss"] != history[1]["loss"]


@pytest.mark.parametrize(
    ("name", "momentum"),
    [("cifar10-condlr-vgg16", 0.45), ("cifar10-condlr-wrn", 0.95), ("cifar100-condlr-wrn", 0.5)],
)
def test_the_condlr_papers_recipes_have_the_settings_of_its_authors_code(name, momentum):
    options = read_recipe(name).optimizer.options
    assert (options["centre"], options["momentum"]) == ("mean", momentum)


@pytest.mark.filterwarnings("ignore:The network collapsed")
@pytest.mark.parametrize("name", [name for name in bundled_recipes() if "-linf" in name])
def test_the_interval_recipes_take_steps(tmp_path, name):
    shape = (1 if "mnist" in name else 3, 4, 4)
    images = np.random.default_rng(0).integers(256, size=(30, *shape), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(30) % 2)
    overrides = {"data.source": str(tmp_path / "images.npz"), "data.validation": 0.1}
    overrides |= {"train.epochs": 2, "train.batch_size": 8, "train.limit": 16}
    first, last = train_recipe(read_recipe(name, overrides), None).history
    assert math.isfinite(last["loss"]) and first["loss"] != last["loss"]
    assert last["radius"] >= read_recipe(name).threat.radius and 0 < last["units_active"] < 1
