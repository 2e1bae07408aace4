"""What ``margrave export`` stores for a recipient."""

import json
from pathlib import Path

import pytest
import torch
from onnx_files import chain, in_runtime, onnx, weights
from table_runs import QUICK, no_plots, start_run, table_rows, write_table  # noqa: F401

import margrave as mg
from margrave.data.framing import Framing
from margrave.models.foreign.about import About
from margrave.models.foreign.loading import load_foreign

pytestmark = pytest.mark.usefixtures("no_plots")

RELEASE = Path(__file__).parents[1] / "promises" / "version-1"


def test_a_recipient_gets_the_runs_test_examples_options_and_units(margrave):
    start_run(margrave, table_rows(), "train", "--seed", 5, "--set", "data.label=label")
    own = margrave("certify", "run", *QUICK, "--json").json
    told = margrave("export", "run", "--out", "m.onnx", "--json").json
    assert told["units"] == "training-set standard deviations"
    assert load_foreign("m.onnx").about.reading["label"] == "label"
    assert str(Path.cwd()).encode() not in Path("m.onnx").read_bytes()
    mg.export(mg.load("run"), (2,), "python.onnx")
    assert load_foreign("python.onnx").about.training == load_foreign("m.onnx").about.training
    theirs = margrave("certify", "m.onnx", "--data", "rows.csv", *QUICK, "--json").json
    keys = ("examples", "clean_accuracy", "certified_accuracy", "units")
    assert [theirs[key] for key in keys] == [own[key] for key in keys]
    assert own["certified_accuracy"] > 0 and not any("unknown" in w for w in theirs["warnings"])


def test_a_foreign_models_flags_all_reach_the_file(margrave, tmp_path):
    users = chain(tmp_path / "user.onnx", [("MatMul", [weights(2, 2)], {})], shape=(2,))
    write_table("rows.csv", table_rows())
    flags = ("--norm", "linf", "--radius", "1/4", "--mean", "1,2", "--std", "1/2")
    told = margrave("export", users, "--out", "m.onnx", "--data", "rows.csv", *flags)
    about, inputs = load_foreign("m.onnx").about, torch.randn(3, 2)
    assert (about.threat.norm, about.threat.radius, about.threat.box) == ("linf", 0.25, None)
    assert (about.classes, about.features) == (("no", "yes"), ("a", "b"))
    assert about.scale_source == "given" and "training-set" not in told.output
    expected = in_runtime(users, (inputs - torch.tensor([1, 2])) * 2)
    assert torch.allclose(in_runtime("m.onnx", inputs), expected, atol=1e-5)
    assert "--radius" in margrave("export", users, "--out", "n.onnx", "--norm", "l2", code=2).error


def test_a_scale_of_the_users_own_is_not_called_a_deviation(margrave):
    threat = mg.Threat("l2", 0.1, box=None, scale=[1.0, 10.0])
    mg.export(torch.nn.Linear(2, 2), (2,), "m.onnx", threat=threat)
    assert "own scale" in margrave("export", "m.onnx", "--out", "m.pt2", "--json").json["units"]


def test_the_metadata_read_back_whole():
    framing = Framing(size=(4, 5), resize=(6, 7), resample="bicubic")
    about = About(input_shape=(3, 4, 5), framing=framing, reading={"decimal": ","}, training={})
    assert About.from_json(json.dumps(about.record()), "a file") == about
    damaged = about.record() | {"framing": {"size": [4, -5], "resize": None}}
    with pytest.raises(mg.MargraveError, match="damaged"):
        About.from_json(json.dumps(damaged), "a file")


def test_an_export_of_the_first_release_opens_and_exports_again(margrave):
    old = RELEASE / "table.onnx"
    stated = json.loads(onnx.load(old).metadata_props[0].value)
    margrave("export", old, "--out", "again.onnx")
    about = load_foreign("again.onnx").about
    assert stated["version"] == 1 and list(about.classes) == stated["classes"]
    assert about.threat.record() == stated["threat"] and about.training is None
    inputs = torch.randn(3, *about.input_shape)
    assert torch.allclose(in_runtime("again.onnx", inputs), in_runtime(old, inputs), rtol=1e-4)
