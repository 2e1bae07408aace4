"""A run resumes only as it began, and stays whole until its replacement is."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from memorising_runs import interrupted_at, judged, random_rows, recipe_for, trained, write_rows

import margrave as mg
from margrave.core.errors import InputError
from margrave.recipes.building import build_data
from margrave.runs.folder import RunFolder
from margrave.runs.training import check_unchanged

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

ROWS = random_rows()


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("rows.csv", ROWS)


def weights(name):
    return Path(name, "model.safetensors").read_bytes()


@pytest.mark.parametrize("finished", [False, True])
def test_changed_examples_are_refused_and_moved_ones_recognised(finished):
    if finished:
        trained("rows.csv", "run")
    else:
        with interrupted_at(2):
            trained("rows.csv", "run")
    edits = {
        "0 added, 40 removed": ROWS[:60],
        "1 added, 1 removed": [(0.25, 0, "no"), *ROWS[1:]],
        "labels or their order": ROWS[::-1],
        "labels or their": [(a, b, "no" if label == "yes" else "yes") for a, b, label in ROWS],
    }
    for cause, rows in edits.items():
        recipe = recipe_for(write_rows("rows.csv", rows))
        with pytest.raises(InputError, match=cause):
            trained("rows.csv", "run", resume=True)
        with pytest.raises(InputError, match=cause):
            check_unchanged(recipe, build_data(recipe), RunFolder(Path("run")))
    Path("rows.csv").unlink()
    trained(write_rows("moved.csv", ROWS), "run", resume=True)
    assert weights("run") == weights(trained("moved.csv", "whole"))
    assert judged("run").source == str(Path("moved.csv").resolve())


def test_changed_starting_weights_and_generated_examples_are_refused():
    generated = {"source": write_rows("extra.csv", random_rows(20, 500)), "share": 0.5}
    keys = {"train__init": trained("rows.csv", "first"), "data__generated": generated}
    with interrupted_at(2):
        trained("rows.csv", "run", **keys)
    shutil.copytree("first", "copy")
    trained("rows.csv", "first", overwrite=True, train__seed=1)
    with pytest.raises(InputError, match=r"the weights of train\.init have changed"):
        trained("rows.csv", "run", resume=True, **keys)
    keys["train__init"] = "copy"
    write_rows("extra.csv", random_rows(20, 600))
    with pytest.raises(InputError, match="generated examples have changed"):
        trained("rows.csv", "run", resume=True, **keys)
    write_rows("extra.csv", random_rows(20, 500))
    trained("rows.csv", "run", resume=True, **keys)
    assert weights("run") == weights(trained("rows.csv", "whole", **keys))


def test_python_resumes_only_with_the_same_examples_threat_and_teacher():
    inputs, labels = torch.rand(60, 2), torch.arange(60) % 2
    usual = {"inputs": inputs, "teacher": torch.nn.Linear(2, 2), "box": (0, 1), "scale": [1, 2]}

    def train(inputs, teacher, box, scale):
        lesson = {"lesson": mg.objectives.IAD(teacher=teacher)}
        mg.train(
            torch.nn.Linear(2, 2),
            (inputs, labels),
            mg.Threat("l2", 0.1, box=box, scale=scale),
            objective=mg.objectives.Objective(lesson, mg.attacks.PGD(steps=1)),
            **{"epochs": 2, "out": "run", "resume": True, "device": "cpu"},
        )

    with interrupted_at(0):
        train(**usual)
    changes = {"inputs": inputs / 2, "teacher": torch.nn.Linear(2, 2), "box": None, "scale": [1, 3]}
    for key, value in changes.items():
        with pytest.raises(InputError, match="60 added" if key == "inputs" else key):
            train(**usual | {key: value})
    train(**usual)
    assert json.loads(Path("run/environment.json").read_text())["device"] == "cpu"


def test_overwriting_keeps_the_old_run_until_the_new_one_is_whole():
    old = weights(trained("rows.csv", "run"))
    Path("run/notes.txt").write_text("mine")
    Path("run/results.json").write_text("old figures")
    keys = {"train__epochs": 3, "data__seed": 1}
    expected = weights(trained("rows.csv", "whole", train__init="run", **keys))
    with interrupted_at(4):
        trained("rows.csv", "run", overwrite=True, train__init="run", **keys)
    assert weights("run") == old
    assert len(RunFolder(Path("run")).history()) == 2
    assert len(judged("run").test) == 20
    with pytest.raises(InputError, match="To keep the run that it was to replace"):
        trained("rows.csv", "run", resume=True)
    for _ in range(2):
        trained("rows.csv", "run", resume=True, train__init="run", **keys)
        assert weights("run") == expected
    assert len(RunFolder(Path("run")).history()) == 3
    assert {path.name for path in Path("run").iterdir()} - {".lock"} == {
        *("model.safetensors", "examples.safetensors", "run.json", "recipe.toml"),
        *("metrics.jsonl", "environment.json", "notes.txt"),
    }


@pytest.mark.parametrize("copies", range(5))
def test_an_exchange_that_was_cut_short_is_completed(copies, monkeypatch):
    trained("rows.csv", "run")
    left = iter(range(copies))

    def copy_or_die(source, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        Path(target).write_bytes(Path(source).read_bytes())

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", copy_or_die)
        trained("rows.csv", "run", overwrite=True, model__widths=[6], data__seed=1)
    assert mg.load("run").blueprint["options"]["widths"] == [6]
    assert judged("run").warnings == ()
    assert not Path("run/replacement").exists()


def test_a_damaged_record_is_named():
    path = Path(trained("rows.csv", "run"), "run.json")
    whole = path.read_text()
    damage = [
        *[(None, key, ...) for key in ("model", "data", "threat", "classes", "input_shape")],
        *[("data", "options", ...), ("threat", "box", ...), ("model", "name", ...)],
        *[(None, "classes", 2), (None, "input_shape", "2"), (None, "identity", [])],
        *[("threat", "radius", -1), ("threat", "scale", "wide"), ("data", "options", {"sed": 1})],
        ("model", "options", {"depth": "deep"}),
        ("model", "low_rank", {"form": 3}),
    ]
    for table, key, value in damage:
        facts = json.loads(whole)
        entries = facts[table] if table else facts
        entries[key] = value
        if value is ...:
            del entries[key]
        path.write_text(json.dumps(facts))
        with pytest.raises(InputError, match=r"run\.json is damaged"):
            judged("run")
    path.write_text(whole)
    record = Path("run/examples.safetensors")
    content = record.read_bytes()
    record.write_bytes(content[:-300] + bytes(100) + content[-200:])
    with pytest.raises(InputError, match=r"examples\.safetensors is damaged"):
        judged("run")
    record.unlink()
    assert len(judged("run").test) == 20
    assert "record" in judged("run").warnings[-1]
