"""No example that trained a model is judged as a test example unannounced."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import pixels, write_image
from memorising_runs import judged, numbers, random_rows, said, trained, write_rows
from table_runs import QUICK, no_plots  # noqa: F401
from torch import nn

import margrave as mg
from margrave.core.errors import InputError, MargraveWarning
from margrave.data.seen import seen_warnings
from margrave.runs.subject import open_subject

ROWS = random_rows()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run on rows.csv, the rows that trained it, and its test rows."""
    monkeypatch.chdir(tmp_path)
    data = mg.load_data(write_rows("rows.csv", ROWS), seed=1)
    trained("rows.csv", "run", data__seed=1)
    return "run", set(numbers(data.train, data.validation)), numbers(data.test)


def test_a_run_keeps_its_own_test_examples_through_any_edit(run):
    name, _, test = run
    assert (numbers(judged(name).test), said(judged(name))) == (test, "")
    chance = random.Random(0)
    for _ in range(12):
        removed, added = chance.randrange(30), chance.randrange(30)
        rows = chance.sample(ROWS, 100 - removed) + random_rows(added, 500)
        rows = [(a, b, chance.choice(["no", "yes"])) for a, b, _ in chance.sample(rows, len(rows))]
        labels = {int(a): label for a, _, label in rows}
        data = judged(name, write_rows(chance.choice(["rows.csv", "moved.csv"]), rows))
        assert numbers(data.test) == [row for row in test if row in labels]
        assert [data.classes[at] for at in data.test.labels] == [
            labels[row] for row in numbers(data.test)
        ]
        assert f"{added} added, {removed} removed" in said(data)


@pytest.mark.parametrize("options", [{"test": 1}, {"seed": 2}, {"test": 0.5}])
def test_another_split_leaves_out_what_trained_the_model(options, run):
    name, _, test = run
    data = judged(name, **options)
    assert set(numbers(data.test)) <= set(test)
    assert options != {"test": 1} or sorted(numbers(data.test)) == sorted(test)
    assert "trained this model or chose its epoch, and are left out" in said(data)
    assert numbers(judged(name, data.source, **data.options).test) == numbers(data.test)


def test_other_data_are_judged_whole_less_what_trained_the_model(run):
    name, training, _ = run
    golden = judged(name, write_rows("golden.csv", random_rows(30, 500)))
    assert (numbers(golden.test), said(golden)) == (list(range(500, 530)), "")
    known = [ROWS[row] for row in sorted(training)[:5]]
    inputs = np.array([row[:2] for row in random_rows(30, 500) + known])
    np.savez("golden.npz", x=inputs, y=["yes"] * 35)
    mixed = judged(name, "golden.npz")
    assert numbers(mixed.test) == list(range(500, 530))
    assert mixed.test.labels.tolist() == [1] * 30
    assert "5 of the 35 examples trained" in said(mixed)
    assert "5 of the 5 examples trained" in said(judged(name, write_rows("known.csv", known)))


def test_the_weights_of_another_run_do_not_inherit_the_record(run):
    other = trained("rows.csv", "other", data__seed=2)
    shutil.copy(Path(other, "model.safetensors"), run[0])
    assert "weights were changed afterwards" in said(judged(run[0]))
    assert said(judged(other)) == ""


def test_a_converted_copy_of_the_data_is_suspected(run):
    converted = write_rows("converted.csv", [(a + 0.001, b, label) for a, b, label in ROWS])
    assert "hold 100 examples, as the model's own did" in said(judged(run[0], converted))


def test_rows_that_were_edited_in_place_are_announced(run):
    name, _, test = run
    write_rows("rows.csv", [(a, b + 1, label) for a, b, label in ROWS])
    assert numbers(judged(name).test) == test
    for options in ({}, {"test": 1}):
        assert "80 examples that trained this model are no longer" in said(judged(name, **options))


def test_files_that_fix_the_splits_are_checked_too(tmp_path):
    write_rows(tmp_path / "data/train.csv", ROWS)
    write_rows(tmp_path / "data/test.csv", ROWS[:3] + random_rows(20, 500))
    with pytest.warns(MargraveWarning, match="copies"):
        name = trained(tmp_path / "data", tmp_path / "run")
    assert len(judged(name).test) == 23
    assert "3 of the 23 test examples are copies" in said(judged(name))
    write_rows(tmp_path / "data/train.csv", ROWS[:90])
    write_rows(tmp_path / "data/test.csv", ROWS[90:] + random_rows(20, 500))
    assert numbers(judged(name).test) == list(range(500, 520))
    assert "10 of the 30 examples trained" in said(judged(name))
    for key, value in (("seed", 4), ("test", 0.5), ("validation", 0.3), ("layout", "classes")):
        with pytest.raises(InputError, match=key):
            judged(name, **{key: value})


def test_fine_tuning_and_distilling_inherit_what_trained_the_first_model(run):
    first, training, test = run
    second = trained("rows.csv", "second", data__seed=2, train__init=first)
    shutil.rmtree(first)
    third = trained("rows.csv", "third", data__seed=3, train__init=second)
    distilling = {"teacher": third, "name": "iad"}
    student = trained(
        "rows.csv",
        "student",
        data__seed=4,
        objective__terms={"lesson": distilling},
        objective__adversary={"name": "pgd", "steps": 1},
    )
    for name in (second, third, student):
        assert len(judged(name).test) >= 18
        assert set(numbers(judged(name).test)) <= set(test)
    elsewhere = trained(write_rows("more.csv", random_rows(50, 500)), "other", train__init=third)
    assert not training & set(numbers(judged(elsewhere, "rows.csv").test))


def test_generated_examples_count_and_hold_no_test_example(run):
    _, _, test = run
    extra = write_rows("extra.csv", random_rows(20, 500) + [ROWS[row] for row in test[:4]])
    generated = {"source": extra, "share": 0.5}
    name = trained("rows.csv", "more", data__seed=1, data__generated=generated)
    assert (numbers(judged(name).test), said(judged(name))) == (test, "")
    assert numbers(judged(name, extra).test) == test[:4]


def test_a_loaded_model_knows_its_examples_in_python(run):
    name, training, test = run
    model, data = mg.load(name), mg.load_data("rows.csv", seed=2)
    tainted = len(training & set(numbers(data.test)))
    threat = mg.Threat("l2", 0.1, box=None, scale=[2.0, 3.0])
    for judge in (mg.certify, mg.audit):
        warnings = judge(model, data.test, threat, effort="quick").warnings
        assert sum(f"{tainted} of the 20 examples trained" in line for line in warnings) == 1
    with pytest.warns(MargraveWarning, match=f"{tainted} of the 20 examples in data.test"):
        mg.train(model, data, threat, epochs=1, out="tuned", device="cpu")
    assert numbers(judged("tuned").test) == [row for row in numbers(data.test) if row in test]
    assert open_subject("tuned").scale_source == "given"
    assert open_subject(name).scale_source == "training"


def own_class():
    return nn.Sequential(nn.Linear(2, 2))


def test_a_run_of_the_users_own_class_is_known_by_its_weights(run, monkeypatch):
    examples = torch.tensor([row[:2] for row in ROWS[:70]]), torch.arange(70) % 2
    mg.train(own_class(), examples, mg.Threat("l2", 0.1, box=None), epochs=1, out="own")
    Path("own_factory.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(2, 2))"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    subject = open_subject("own_factory:build", weights=Path("own/model.safetensors"))
    assert numbers(subject.data("rows.csv", {}).test) == list(range(70, 100))


def write_photographs(folder, names):
    """The first pixel of photograph n has the value n."""
    for number, name in enumerate(names):
        image = pixels(8, 8, 3, seed=number)
        image[:4, :4] = number
        write_image(Path(folder, ("cat", "dog")[number % 2], f"{name}.png"), image)


def photographs(split):
    return (split.inputs[:, 0, 0, 0] * 255).round().long().tolist()


def test_photographs_are_recognised_under_other_names_and_at_other_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photographs("photos", range(40))
    test = photographs(mg.load_data("photos").test)
    trained("photos", "run")
    shutil.rmtree("photos")
    write_photographs("photos", range(900, 859, -1))
    assert photographs(judged("run").test) == test
    assert "1 added, 0 removed" in said(judged("run"))
    model = mg.load("run")
    larger = nn.Sequential(nn.AdaptiveAvgPool2d(8), model)
    data = mg.load_data("photos", size=16, seed=3)
    with pytest.warns(MargraveWarning, match="already trained"):
        mg.train(larger, data, mg.Threat("l2", 0.1), epochs=1)
    assert seen_warnings(larger, data.test)


def test_an_export_finds_its_test_examples_or_says_that_it_cannot(run, margrave):
    pytest.importorskip("onnxruntime")
    name, _, test = run
    margrave("export", name, "--out", "model.onnx")
    shutil.rmtree(name)
    for options in ({}, {"seed": 1}):
        data = judged("model.onnx", "rows.csv", **options)
        assert (numbers(data.test), said(data)) == (test, "")
    for source, options in ((write_rows("turned.csv", ROWS[::-1]), {}), ("rows.csv", {"test": 1})):
        assert sorted(numbers(judged("model.onnx", source, **options).test)) == sorted(test)
    longer = write_rows("longer.csv", ROWS + random_rows(1, 500))
    assert "test examples are unknown" in said(judged("model.onnx", longer))
    assert len(json.dumps(open_subject("model.onnx").training.shipped)) < 250


def test_a_foreign_model_is_judged_on_all_examples_unless_a_split_is_asked_for(run):
    pytest.importorskip("onnxruntime")
    mg.export(own_class(), (2,), "plain.onnx", classes=["yes", "no"])
    data = judged("plain.onnx", "rows.csv")
    assert (numbers(data.test), said(data)) == (list(range(100)), "")
    assert data.test.labels.tolist() == [int(row[2] == "no") for row in ROWS]
    assert torch.allclose(data.scale, data.test.inputs.std(0))
    assert open_subject("plain.onnx").scale_source == "judged"
    assert len(judged("plain.onnx", data.source, **data.options).test) == 100
    drawn = judged("plain.onnx", "rows.csv", seed=1)
    assert numbers(drawn.test) == run[2]
    assert "20 of the 100 examples were drawn" in said(drawn)


def as_version_1(name):
    path = Path(name, "run.json")
    facts = json.loads(path.read_text())
    del facts["identity"], facts["scale_source"]
    path.write_text(json.dumps(facts | {"version": 1}))
    Path(name, "examples.safetensors").unlink()


def test_a_run_without_a_record_keeps_its_split_and_says_what_it_cannot_know(run):
    name, training, test = run
    as_version_1(name)
    assert numbers(judged(name).test) == test
    assert "did not record" in said(judged(name))
    assert "has changed" not in said(judged(name))
    assert sorted(numbers(judged(name, test=1).test)) == sorted(test)
    assert len(judged(name, write_rows("golden.csv", random_rows(30, 500))).test) == 30
    tuned = judged(trained("rows.csv", "tuned", train__init=name))
    assert not training & set(numbers(tuned.test))
    assert "not recorded" in said(tuned)
    Path("rows.csv").rename("moved.csv")
    assert numbers(judged(name, "moved.csv").test) == test
    write_rows("rows.csv", ROWS + random_rows(1, 500))
    assert "The table has changed" in said(judged(name))


@pytest.mark.usefixtures("no_plots")
def test_the_command_line_shows_the_same_figure_after_a_row_is_added(run, margrave):
    before = margrave("certify", "run", *QUICK, "--json").json
    write_rows("rows.csv", random_rows(1, 500) + ROWS)
    after = margrave("certify", "run", *QUICK, "--json").json
    assert (after["examples"], after["hash"]) == (20, before["hash"])
    assert any("1 added" in line for line in after["warnings"])
