import csv
import io
import sys

import numpy as np
import pytest
import torch
from data_files import csv_text, table_rows, write_classes, write_image

import margrave as mg
from margrave.recipes.choosing import choose_recipe
from margrave.recipes.reading import checked_recipe
from margrave.runs.training import train_recipe

FORMULA = "=HYPERLINK(1)"
NETS = """
import torch
def two_pixels():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2, 2, bias=False))
    model[1].weight.data = torch.eye(2)
    return model
def unbounded():
    return torch.nn.Sequential(two_pixels(), torch.nn.LayerNorm(2))
"""


@pytest.fixture
def answers(margrave):
    return lambda *arguments: margrave("predict", *arguments, "--json").json["predictions"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on a table, one of whose classes looks like a formula, and that table."""
    folder = tmp_path_factory.mktemp("table")
    rows = table_rows(60)
    for row in rows[1:]:
        row[3] = FORMULA if float(row[1]) > 2000 else "small"
    (folder / "rows.csv").write_text(csv_text(rows), "utf-8")
    values, _ = choose_recipe(mg.load_data(folder / "rows.csv"))
    train_recipe(checked_recipe(values, {"train.epochs": 25}), folder / "run")
    return folder / "run", folder / "rows.csv"


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "pixel_nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_image(tmp_path / "new" / "a.png", np.uint8([[204, 51]]))
    write_image(tmp_path / "new" / "b.png", np.uint8([[100, 101]]))


def test_predictions_are_those_of_the_certificate(answers, trained):
    run, table = trained
    data = mg.load_data(table)
    threat = mg.Threat("l2", 0.5, box=None, scale=data.scale)
    certificate = mg.certify(mg.load(run), data.test, threat, effort="quick")
    assert certificate.clean_accuracy > 0.8
    rows = answers(run, table)
    rows = [rows[index] for index in data.test.rows]
    assert [row["class"] for row in rows] == [data.classes[at] for at in certificate.predictions]
    assert [row["radius"] for row in rows] == pytest.approx(certificate.radii.tolist(), abs=1e-5)


def test_a_formula_stays_text_in_csv(margrave, trained, tmp_path):
    printed = margrave("predict", *trained, "--csv", "--out", "out.csv").output
    assert printed == (tmp_path / "out.csv").read_text("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert {row["class"] for row in rows} == {f"'{FORMULA}", "small"}
    assert rows[0]["units"] == "training-set standard deviations"
    assert "--overwrite" in margrave("predict", *trained, "--out", "out.csv", code=2).error


def test_an_exported_file_predicts_and_certifies_as_its_run(margrave, answers, trained, tmp_path):
    pytest.importorskip("onnxruntime")
    run, table = trained
    margrave("export", run, "--out", "m.onnx")
    reordered = csv_text([line.split(",")[::-1] for line in table.read_text("utf-8").splitlines()])
    (tmp_path / "new.csv").write_text(reordered, "utf-8")
    shipped, live = answers("m.onnx", "new.csv"), answers(run, table)
    assert [row["class"] for row in shipped] == [row["class"] for row in live]
    assert [r["radius"] for r in shipped] == pytest.approx([r["radius"] for r in live], abs=1e-4)
    test = mg.load_data(table).test
    proved = [
        live[row]["label"] == label and live[row]["radius"] > 0.5
        for row, label in zip(test.rows, test.labels.tolist(), strict=True)
    ]
    result = margrave("certify", "m.onnx", "--data", table, "--effort", "quick", "--json").json
    assert any(proved) and result["certified_accuracy"] == pytest.approx(np.mean(proved))


@pytest.mark.usefixtures("users_folder")
def test_radii_worked_by_hand_and_abstention(margrave, answers):
    # The logits are the two pixels, so the radius is their difference over √2.
    first, second = answers("pixel_nets:two_pixels", "new")
    assert (first["class"], second["class"]) == ("0", "1")
    assert first["radius"] == pytest.approx(0.6 / 2**0.5, rel=1e-5)
    printed = margrave("predict", "pixel_nets:two_pixels", "new", "--radius", "36/255").output
    lines = [line.split()[1:] for line in printed.splitlines()[1:]]
    assert lines == [["0", "0.4242"], ["(abstains)", "0.002772"]]


@pytest.mark.usefixtures("users_folder")
def test_a_model_without_a_bound_gives_classes_and_abstains_when_asked_to_prove(answers):
    rows = answers("pixel_nets:unbounded", "new")
    assert [(row["class"], row["radius"]) for row in rows] == [("0", None), ("1", None)]
    assert all(row["abstained"] for row in answers("pixel_nets:unbounded", "new", "--radius", 0.01))


def test_a_folder_of_photos_trains_and_a_photo_of_another_size_fits(margrave, answers, tmp_path):
    write_classes(tmp_path / "photos", count=6)
    small = ("--set", "train.epochs=1", "--set", "model.depth=0", "--set", "model.dense_depth=0")
    told = margrave("train", "--data", "photos", "--out", "run", *small).error
    assert "training images of 3×6×8 in 2 classes" in told
    (row,) = answers("run", write_image(tmp_path / "grey.png", np.full((50, 40), 51, np.uint8)))
    assert row["class"] == ("cat", "dog")[mg.load("run")(torch.full((1, 3, 6, 8), 0.2)).argmax()]


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("predict", "pixel_nets:two_pixels", "missing.png"), "no file or folder missing.png"),
        (("predict", "pixel_nets:two_pixels", "pixel_nets.py"), "not named as an image"),
        (("predict", "pixel_nets:two_pixels", "new", "--radius", "-1"), "radius"),
        (("predict", "pixel_nets:two_pixels", "new", "--set", "data.size=5"), "(1, 5, 5)"),
        (("export", "pixel_nets:two_pixels", "--out", "m.onnx"), "--data"),
    ],
)
def test_bad_input_exits_with_code_2(margrave, arguments, cause):
    finished = margrave(*arguments, code=2)
    assert not finished.output and cause in finished.error
