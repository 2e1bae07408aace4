import csv
import io
import json
import sys

import numpy as np
import pytest
import torch
from data_files import csv_text, pixels, table_rows, write_classes, write_image

import margrave as mg
from margrave.cli.main import main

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


def margrave(*arguments):
    """Return the exit code, standard output and standard error."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["margrave", *map(str, arguments)])
        patch.setattr(sys, "stdout", printed := io.StringIO())
        patch.setattr(sys, "stderr", told := io.StringIO())
        main()
    return stop.value.code, printed.getvalue(), told.getvalue()


def answers(*arguments):
    code, printed, told = margrave("predict", *arguments, "--json")
    assert code == 0, told
    return json.loads(printed)["predictions"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on a table, one of whose classes looks like a formula, and that table."""
    folder = tmp_path_factory.mktemp("table")
    rows = table_rows(60)
    for row in rows[1:]:
        row[3] = FORMULA if float(row[1]) > 2000 else "small"
    (folder / "rows.csv").write_text(csv_text(rows), "utf-8")
    flags = ("--data", folder / "rows.csv", "--out", folder / "run", "--set", "train.epochs=25")
    code, _, told = margrave("train", *flags)
    assert code == 0 and "radius 0.5 in training-set standard deviations" in told
    return folder / "run", folder / "rows.csv"


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "pixel_nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_image(tmp_path / "new" / "a.png", np.uint8([[204, 51]]))
    write_image(tmp_path / "new" / "b.png", np.uint8([[100, 101]]))


def test_predictions_are_those_of_the_certificate(trained):
    run, table = trained
    data = mg.load_data(table)
    threat = mg.Threat("l2", 0.5, box=None, scale=data.scale)
    certificate = mg.certify(mg.load(run), data.test, threat, effort="quick")
    assert certificate.clean_accuracy > 0.8
    rows = answers(run, table)
    rows = [rows[index] for index in data.test.rows]
    assert [row["class"] for row in rows] == [data.classes[at] for at in certificate.predictions]
    assert [row["radius"] for row in rows] == pytest.approx(certificate.radii.tolist())


def test_a_formula_stays_text_in_csv(trained, tmp_path):
    code, printed, _ = margrave("predict", *trained, "--csv", "--out", tmp_path / "out.csv")
    assert code == 0 and printed == (tmp_path / "out.csv").read_text("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert {row["class"] for row in rows} == {f"'{FORMULA}", "small"}
    assert rows[0]["units"] == "training-set standard deviations"
    code, _, told = margrave("predict", *trained, "--out", tmp_path / "out.csv")
    assert code == 2 and "--overwrite" in told


def test_an_exported_file_predicts_and_certifies_as_its_run(trained, tmp_path):
    pytest.importorskip("onnxruntime")
    run, table = trained
    assert margrave("export", run, "--out", tmp_path / "m.onnx")[0] == 0
    reordered = csv_text([line.split(",")[::-1] for line in table.read_text("utf-8").splitlines()])
    (tmp_path / "new.csv").write_text(reordered, "utf-8")
    shipped, live = answers(tmp_path / "m.onnx", tmp_path / "new.csv"), answers(run, table)
    assert [row["class"] for row in shipped] == [row["class"] for row in live]
    assert [r["radius"] for r in shipped] == pytest.approx([r["radius"] for r in live], abs=1e-4)
    flags = ("--data", table, "--effort", "quick", "--json")
    ours, theirs = (
        json.loads(margrave("certify", model, *flags, "--out", tmp_path / name)[1])
        for model, name in ((run, "ours"), (tmp_path / "m.onnx", "theirs"))
    )
    assert (
        theirs["radius"] == 0.5 and theirs["certified_accuracy"] == ours["certified_accuracy"] > 0
    )


@pytest.mark.usefixtures("users_folder")
def test_radii_worked_by_hand_and_abstention():
    # The logits are the two pixels, so the radius is their difference over √2.
    first, second = answers("pixel_nets:two_pixels", "new")
    assert (first["class"], second["class"]) == ("0", "1")
    assert first["radius"] == pytest.approx(0.6 / 2**0.5, rel=1e-5)
    code, printed, _ = margrave("predict", "pixel_nets:two_pixels", "new", "--radius", "36/255")
    lines = [line.split()[1:] for line in printed.splitlines()[1:]]
    assert code == 0 and lines == [["0", "0.4242"], ["(abstains)", "0.002772"]]


@pytest.mark.usefixtures("users_folder")
def test_a_model_without_a_bound_gives_classes_and_abstains_when_asked_to_prove():
    rows = answers("pixel_nets:unbounded", "new")
    assert [(row["class"], row["radius"]) for row in rows] == [("0", None), ("1", None)]
    assert all(row["abstained"] for row in answers("pixel_nets:unbounded", "new", "--radius", 0.01))


def test_photos_of_any_size_are_fitted_to_a_run(tmp_path):
    write_classes(tmp_path / "photos", count=6)
    flags = ("--data", tmp_path / "photos", "--out", tmp_path / "run", "--set", "train.epochs=1")
    assert margrave("train", *flags)[0] == 0
    (row,) = answers(tmp_path / "run", write_image(tmp_path / "grey.jpg", pixels(50, 40)))
    inputs = mg.load_data(tmp_path / "photos").test.inputs
    assert (
        row["class"] in ("cat", "dog") and torch.isfinite(mg.load(tmp_path / "run")(inputs)).all()
    )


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
def test_bad_input_exits_with_code_2(arguments, cause):
    code, printed, told = margrave(*arguments)
    assert (code, printed) == (2, "") and cause in told
