"""Programs and stored runs of every release keep working."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from public_interface import SNAPSHOT, interface
from safetensors.torch import load_file
from torch.testing import assert_close

import margrave as mg

STORED = Path(__file__).parent / "version-1"


def test_nothing_promised_is_gone_and_nothing_new_is_unlisted():
    promised, offered = set(SNAPSHOT.read_text().splitlines()), interface()
    assert not promised - offered, "these were promised for good"
    assert not offered - promised, "if these are meant for good, run tests/public_interface.py"


@pytest.mark.parametrize("name", ["bro", "condlr", "specformer"])
def test_stored_weights_give_the_stored_logits(name):
    expected = load_file(STORED / "logits.safetensors")[name]
    inputs = mg.load_data("digits").test.inputs[: len(expected)]
    with torch.no_grad():
        assert_close(mg.load(STORED / name)(inputs), expected, rtol=1e-4, atol=1e-5)


def test_a_stored_run_reports_and_is_judged_again(margrave, tmp_path):
    run = shutil.copytree(STORED / "bro", tmp_path / "run")
    stored = json.loads((run / "results.json").read_text())
    margrave("report", run)
    assert f"{100 * stored['attacked_accuracy']:.1f}" in (run / "report.html").read_text()
    again = margrave(
        "certify", run, "--limit", stored["examples"], "--effort", "quick", "--json"
    ).json
    assert again["clean_accuracy"] == stored["clean_accuracy"]
    assert again["certified_accuracy"] >= stored["certified_accuracy"] > 0


def test_a_stored_checkpoint_resumes_from_its_stored_recipe(margrave, tmp_path):
    run = shutil.copytree(STORED / "interrupted", tmp_path / "run")
    done = margrave("train", run / "recipe.toml", "--out", run, "--resume", "--json")
    assert "Resuming at step" in done.error
    assert done.json["epochs"] == 2
