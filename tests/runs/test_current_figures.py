"""Only figures of these weights on these examples are current, in every output."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from table_runs import (
    QUICK,
    card,
    flipped,
    no_plots,  # noqa: F401
    scale_last_weights,
    sections,
    start_run,
    stored,
    table_rows,
    write_table,
)

import margrave as mg
from margrave.core.errors import MargraveWarning
from margrave.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_plots")

ROWS = table_rows()
RELEASE = Path(__file__).parents[1] / "promises" / "version-1"
EDITS = {
    "the test examples have changed": lambda: write_table("rows.csv", flipped(ROWS)),
    "the model's weights have changed": lambda: scale_last_weights(-1),
}


def floor(share):
    return math.floor(1000 * share + 1e-9) / 10


@pytest.mark.parametrize("change", EDITS)
def test_an_edit_outdates_the_figures_and_undoing_it_brings_them_back(margrave, change):
    first = start_run(margrave, ROWS).json
    files = {name: Path(name).read_bytes() for name in ("rows.csv", "run/model.safetensors")}
    EDITS[change]()

    assert change in margrave("report", "run", "--out", "elsewhere.html").error
    assert stored()["certified_accuracy"] is None
    for page in ("elsewhere.html", "run/report.html"):
        (section,) = sections(page)
        assert change in section and card(section, "certified") is None

    second = margrave("certify", "run", *QUICK, "--limit", 20, "--json").json
    assert second["certified_accuracy"] < 0.3 < first["certified_accuracy"]
    assert stored()["certified_accuracy"] == second["certified_accuracy"]
    assert stored()["attacked_accuracy"] is None
    assert card(sections()[0], "certified") == floor(second["certified_accuracy"])

    for name, content in files.items():
        Path(name).write_bytes(content)
    mg.report("run", "run/report.html")
    keys = ("certified_accuracy", "attacked_accuracy", "model_identity", "examples_identity")
    assert [stored()[key] for key in keys] == [first[key] for key in keys]
    assert [each["status"] for each in stored()["judgements"]] == ["current"] * 2 + ["outdated"]


def test_moved_data_is_recognised_and_missing_data_is_marked(margrave):
    first = start_run(margrave, ROWS).json
    moved = Path("rows.csv").rename("moved.csv").resolve()
    assert "no longer there" in margrave("report", "run", "--json").json["warnings"][0]
    assert stored()["status"] == "not rechecked" and "Not rechecked" in sections()[0]

    assert "new place with --data" in margrave("certify", "run", code=2).error
    margrave("certify", "run", "--data", moved, *QUICK)
    assert margrave("certify", "run", *QUICK, "--json").json["data"] == str(moved)
    margrave("report", "run")
    assert (stored()["status"], stored()["data"]) == ("current", str(moved))
    assert stored()["attacked_accuracy"] == first["attacked_accuracy"]
    assert len(stored()["judgements"]) == 2


def test_deleting_edited_data_does_not_revive_its_figures(margrave):
    start_run(margrave, ROWS)
    write_table("rows.csv", flipped(ROWS))
    margrave("report", "run")
    Path("rows.csv").unlink()
    margrave("report", "run")
    assert stored()["clean_accuracy"] is None


def test_other_data_never_stands_under_the_name_of_the_run(margrave):
    start_run(margrave, ROWS, "train")
    write_table("other.csv", flipped(table_rows(seed=1)))
    other = margrave("audit", "run", "--data", "other.csv", *QUICK, "--json").json
    assert stored()["clean_accuracy"] is None
    own = margrave("certify", "run", *QUICK, "--limit", 20, "--json").json
    assert stored()["data"] == own["data"] and stored()["attacked_accuracy"] is None
    first, second = sections()
    for section, result in ((first, own), (second, other)):
        assert result["data"] in section
        assert card(section, "certified") == floor(result["certified_accuracy"])


def test_every_output_follows_the_most_thorough_certificate(margrave):
    quick = start_run(margrave, ROWS).json
    thorough = margrave("certify", "run", "--json").json
    assert thorough["certified_accuracy"] > quick["certified_accuracy"]
    assert thorough["most_thorough"] is None

    again = margrave("certify", "run", *QUICK, "--limit", 10, "--json").json
    for result in (stored(), again["most_thorough"]):
        assert result["certified_accuracy"] == thorough["certified_accuracy"]
        assert result["attacked_accuracy"] == quick["attacked_accuracy"]
    (section,) = sections()
    assert card(section, "certified") == floor(thorough["certified_accuracy"])
    assert f" {round(thorough['certified_accuracy'] * thorough['examples'])} certified" in section


FACTORIES = """
from torch import nn
def relu(): return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
def sigmoid(): return nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 2))
"""


def test_a_floor_above_the_ceiling_is_explained_in_every_output(margrave):
    start_run(margrave, ROWS, "train")
    a, b = mg.load_data("rows.csv").test.inputs[0].tolist()
    first = min(ROWS, key=lambda row: abs(row[0] - a) + abs(row[1] - b))
    predicted = ("no", "yes")[mg.load("run")(torch.tensor([[a, b]])).argmax()]
    wrong = flipped([(*first[:2], predicted)])[0]
    write_table("rows.csv", [wrong if row == first else row for row in ROWS])
    assert margrave("certify", "run", *QUICK, "--json").json["certified_accuracy"] > 0
    result = margrave("audit", "run", *QUICK, "--limit", 1, "--json").json
    assert result["attacked_accuracy"] == 0
    for text in (" ".join(stored()["warnings"]), sections()[0]):
        assert "attacked accuracy of 1, so the first may lie above the second" in text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_data_and_a_run_with_latin_1_names(margrave):
    expected = start_run(margrave, ROWS).json["certified_accuracy"]
    data, out = Path("rows.csv").rename("caf\udce9.csv"), "caf\udce9"
    for flags in ((), ("--resume",)):
        margrave("train", "table.toml", "--data", data, "--out", out, *flags)
    assert margrave("certify", out, *QUICK, "--json").json["certified_accuracy"] == expected


def test_a_folder_of_judgements_keeps_to_one_graph_and_never_runs_its_factory(margrave):
    Path("two_graphs.py").write_text(FACTORIES)
    write_table("rows.csv", ROWS)
    weights = {
        "0.weight": torch.tensor([[-1.0, 0], [1, 0]]),
        "0.bias": torch.tensor([0.5, -0.5]),
        "2.weight": torch.eye(2),
        "2.bias": torch.tensor([0.1, 0]),
    }
    save_file(weights, "weights.safetensors")
    flags = ("--weights", "weights.safetensors", "--data", "rows.csv", "--radius", 0.2, *QUICK)
    flags += ("--out", "judged")
    first = margrave("certify", "two_graphs:relu", *flags, "--json").json
    assert "results and no model" in margrave("certify", "judged", code=2).error
    refusal = margrave("certify", "two_graphs:sigmoid", *flags, code=2).error
    assert "another function with the same weights" in refusal
    assert stored("judged")["certified_accuracy"] == first["certified_accuracy"] > 0

    del sys.modules["two_graphs"]
    margrave("report", "judged")
    assert "two_graphs" not in sys.modules and stored("judged")["status"] == "not rechecked"
    save_file(weights | {"2.weight": -torch.eye(2)}, "weights.safetensors")
    margrave("report", "judged")
    assert stored("judged")["certified_accuracy"] is None


def test_figures_of_version_1_are_marked_and_never_merged_with_new_ones(margrave):
    shutil.copytree(RELEASE / "bro", "run")
    before = stored()
    assert "not rechecked" in margrave("report", "run").error
    assert stored() == before
    (section,) = sections()
    assert "Not rechecked" in section and card(section, "attacked") == 71.5

    margrave("certify", "run", *QUICK, "--radius", 0.2, "--limit", 5)
    after = stored()
    assert after["status"] == "not rechecked"
    assert all(
        after[key] == before[key] for key in before.keys() - {"version", "warnings", "judgements"}
    )
    for old, new in zip(before["judgements"], after["judgements"], strict=False):
        assert old.items() <= new.items()

    margrave("audit", "run", *QUICK, "--limit", 5)
    assert (stored()["status"], stored()["examples"]) == ("current", 5)
    assert before.keys() <= stored().keys()
    assert ["Not rechecked" in section for section in sections()] == [False, False, True]


def test_a_locked_folder_is_still_reported_truly(margrave):
    start_run(margrave, ROWS)
    scale_last_weights(-1)
    with RunFolder(Path("run")).locked(), pytest.warns(MargraveWarning, match="still show"):
        mg.report("run", "page.html")
    assert card(sections("page.html")[0], "clean") is None


def test_the_stored_breaks_are_those_of_the_audit(margrave):
    result = start_run(margrave, ROWS).json
    (path,) = Path("run/judgements").glob("*/audit-*.safetensors")
    breaks, labels = load_file(path), json.loads(path.with_suffix(".json").read_text())["labels"]
    assert int((~breaks["broken"]).sum()) / len(labels) == result["attacked_accuracy"] < 1
    answers = mg.load("run")(breaks["adversarial"]).argmax(1)
    assert (answers != torch.tensor(labels)[breaks["broken"]]).all()


def test_damaged_results_are_named(margrave):
    start_run(margrave, ROWS)
    (certificate,) = Path("run/judgements").glob("*/certificate-*.json")
    index = Path("run/results.json")
    damages = [
        (index, lambda record: record | {"judgements": [7]}, "results.json is damaged"),
        (index, lambda record: record | {"judgements": [{"kind": "audit"}]}, "it lacks 'effort'"),
        (index, lambda record: record | {"version": 99}, "Upgrade"),
        (
            certificate,
            lambda record: record | {"certified_accuracy": 0.99},
            "disagree on certified",
        ),
        (certificate, lambda record: record | {"ledger": 3}, "are damaged"),
        (certificate, lambda record: record | {"certified": [True]}, "are damaged"),
        (Path("run/analyses.json"), lambda record: {"version": 2}, "analyses.json is damaged"),
    ]
    for path, damage, cause in damages:
        whole = path.read_text()
        path.write_text(json.dumps(damage(json.loads(whole))))
        assert cause in margrave("report", "run", code=2).error
        if path == index:
            assert cause in margrave("certify", "run", code=2).error
        path.write_text(whole)
    certificate.unlink()
    assert certificate.name in margrave("report", "run", code=2).error


def test_a_report_replaces_no_file_but_a_report(margrave):
    start_run(margrave, ROWS, "train")
    for out in ("rows.csv", "run/run.json"):
        before = Path(out).read_bytes()
        assert out in margrave("report", "run", "--out", out, code=2).error
        assert Path(out).read_bytes() == before
    assert "folder" in margrave("report", "run", "--out", ".", code=2).error
