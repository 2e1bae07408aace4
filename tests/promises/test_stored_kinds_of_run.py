"""Runs of the kinds that format version 2 added keep their figures."""

import json
import shutil
from pathlib import Path

import pytest
from promises.own_data import write_claims, write_table

STORED = Path(__file__).parent / "version-2"


@pytest.mark.parametrize(
    "name, write, figure",
    [
        ("encoded", write_claims, "certified_accuracy"),
        ("fine-tuned", write_table, "certified_accuracy"),
        ("smoothed", write_table, "smoothed_certified_accuracy"),
    ],
)
def test_a_run_is_certified_again_as_it_was(margrave, tmp_path, name, write, figure):
    run = shutil.copytree(STORED / name, tmp_path / name)
    stored, data = json.loads((run / "results.json").read_text()), write(tmp_path / "moved.csv")
    found = margrave("certify", run, "--data", data, "--effort", "quick", "--json").json
    assert found["examples_identity"] == stored["examples_identity"]
    assert found[figure] == stored[figure] > 0
