"""``predict`` reads new inputs as the model's own data were read, and says how."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from data_files import write_image

import margrave as mg
from margrave.recipes.choosing import choose_recipe
from margrave.recipes.reading import checked_recipe
from margrave.runs.training import train_recipe

NETS = """
import torch
from torch import nn
def line(weight, bias, *after):
    model = nn.Sequential(nn.Flatten(), nn.Linear(len(weight), 1), *after)
    model[1].weight.data, model[1].bias.data = torch.tensor([weight]), torch.tensor([bias])
    return model
def probability():
    return line([1.0], -2.0, nn.Sigmoid())
class Cube(nn.Module):
    def forward(self, x):
        return x * x * x
def unbounded_probability():
    return line([1.0], -2.0, Cube(), nn.Sigmoid())
def far_out():
    return line([1.0], -2.0**24)
def brightness():
    return line([1.0, 0.0], -0.5)
"""


@pytest.fixture(autouse=True)
def nets(tmp_path, monkeypatch):
    (tmp_path / "line_nets.py").write_text(NETS)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def answers(margrave):
    return lambda *arguments: margrave("predict", *arguments, "--json").json["predictions"]


def train(folder, text, **options):
    (folder / "rows.csv").write_text(text)
    values, _ = choose_recipe(mg.load_data(folder / "rows.csv", **options))
    train_recipe(checked_recipe(values, {"train.epochs": 12}), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module", params=["given", "guessed"])
def german(request, tmp_path_factory):
    """A run whose classes part at a pay of 2000, which its table writes as 2.000."""
    tail, options = ("", {"decimal": ","}) if request.param == "given" else (",0", {})
    pays = [*range(1000, 1600, 20), *range(2400, 3000, 20)]
    rows = [
        f"{p // 1000}.{p % 1000:03}{tail};{p % 7};{'high' if p > 2000 else 'low'}" for p in pays
    ]
    return train(tmp_path_factory.mktemp("german"), "\n".join(["pay;n;kind", *rows]), **options)


def test_the_decimal_mark_of_training_holds_for_a_run_and_its_export(
    margrave, answers, german, tmp_path
):
    (tmp_path / "new.csv").write_text("pay;n\n2.900;3\n")
    np.save(tmp_path / "new.npy", np.float32([[2900, 3]]))
    written, exact = answers(german, "new.csv", "new.npy")
    assert written["class"] == "high" and written["radius"] == pytest.approx(exact["radius"])
    assert answers(german, "new.csv", "--set", 'data.decimal="."')[0]["class"] == "low"
    pytest.importorskip("onnxruntime")
    margrave("export", german, "--out", "model.onnx")
    assert answers("model.onnx", "new.csv")[0]["class"] == "high"


def test_bytes_are_not_pixels_to_a_model_of_a_table(answers, tmp_path):
    rows = "".join(f"{n},{n % 7},{'high' if n > 120 else 'low'}\n" for n in range(0, 240, 4))
    run = train(tmp_path, "a,b,kind\n" + rows)
    np.save(tmp_path / "bytes.npy", np.uint8([[230, 3]]))
    np.save(tmp_path / "floats.npy", np.float32([[230, 3]]))
    as_bytes, as_floats = answers(run, "bytes.npy", "floats.npy")
    assert as_bytes["label"] == mg.load(run)(torch.tensor([[230.0, 3]])).argmax()
    assert as_bytes["class"] == "high" and as_bytes["radius"] == pytest.approx(as_floats["radius"])


def test_a_probability_parts_the_classes_at_one_half(answers, tmp_path):
    np.save(tmp_path / "new.npy", np.float32([[1.9], [2.5]]))
    rows = answers("line_nets:probability", "new.npy")
    assert [row["label"] for row in rows] == [0, 1]
    assert [row["radius"] for row in rows] == pytest.approx([0.1, 0.5], abs=1e-4)
    rows = answers("line_nets:unbounded_probability", "new.npy")
    assert [(row["label"], row["radius"]) for row in rows] == [(0, None), (1, None)]


def test_the_radius_holds_around_the_number_in_the_file(answers, tmp_path):
    # The boundary is at 2^24, and float32 would round this input up to 2^24 + 4.
    (tmp_path / "new.csv").write_text(f"x\n{2**24 + 3}.25\n")
    (row,) = answers("line_nets:far_out", "new.csv")
    assert row["label"] == 1 and 2 < row["radius"] <= 3.25


def test_the_box_is_named_and_can_be_set(margrave, tmp_path):
    write_image(tmp_path / "a.png", np.uint8([[204, 0]]))
    np.save(tmp_path / "b.npy", np.float32([[204, 0]]))
    finished = margrave("predict", "line_nets:brightness", "a.png")
    assert "inputs stay in [0, 1]" in finished.output
    assert finished.error.startswith("Opening line_nets:brightness")
    assert "no box" in margrave("predict", "line_nets:brightness", "b.npy", "--csv").output
    wide = margrave(
        "predict", "line_nets:brightness", "a.png", "--set=threat.box=[0,255]", "--json"
    )
    assert wide.json["box"] == [0, 255]
    assert wide.json["predictions"][0]["radius"] == pytest.approx(203.5, rel=1e-4)
    narrow = margrave("predict", "line_nets:brightness", "b.npy", "--set=threat.box=[0,1]", code=2)
    assert "b.npy[0] holds the value 204" in narrow.error


def test_raw_units_can_be_asked_for(margrave, german, tmp_path):
    (tmp_path / "new.csv").write_text("pay;n\n2900;3\n")
    usual = margrave("predict", german, "new.csv", "--json").json
    raw = margrave("predict", german, "new.csv", "--json", "--set=data.units=raw").json
    assert (usual["units"], raw["units"]) == ("training-set standard deviations", "raw input units")
    assert raw["predictions"][0]["radius"] > usual["predictions"][0]["radius"] > 0


@pytest.mark.parametrize(
    "setting",
    [
        "data.seed=1",
        "data.test=0.5",
        "audit.limit=3",
        "certify.limit=3",
        "data.label=x",
        "data.size=4",
    ],
)
def test_a_setting_without_effect_is_refused(margrave, tmp_path, setting):
    np.save(tmp_path / "new.npy", np.float32([[1.9]]))
    finished = margrave("predict", "line_nets:probability", "new.npy", "--set", setting, code=2)
    assert setting.partition("=")[0] in finished.error


def test_only_earlier_predictions_are_replaced(margrave, tmp_path):
    for name in ("new.csv", "other.csv"):
        (tmp_path / name).write_text("x\n1.5\n")
    (tmp_path / "link.csv").symlink_to("new.csv")
    command = ("predict", "line_nets:probability", "new.csv", "--overwrite", "--out")
    for name in ("new.csv", "link.csv", "other.csv"):
        margrave(*command, name, code=2)
        assert (tmp_path / name).read_text() == "x\n1.5\n"
    for name in ("out.csv", "out.csv", "out.json", "out.json"):
        margrave(*command, name)


def test_it_speaks_before_it_imports_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; sys.argv = ['margrave', 'predict', 'net', '.'];"
        "from margrave.cli.main import main; main()"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stderr.startswith("Opening net")


def test_a_large_model_shows_its_classes_before_it_is_bounded(margrave, tmp_path, monkeypatch):
    monkeypatch.setattr("margrave.runs.predictions.MANY_WEIGHTS", 1)
    np.save(tmp_path / "new.npy", np.float32([[1.9], [2.5]]))
    said = margrave("predict", "line_nets:probability", "new.npy").error
    assert "new.npy[0]: 0\nnew.npy[1]: 1\nBounding" in said
