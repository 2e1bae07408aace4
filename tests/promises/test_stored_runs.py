"""Runs on a user's own files, stored by a release, keep their splits and figures."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from promises.own_data import write_photographs, write_table
from safetensors.torch import load_file

import margrave as mg
from margrave.auditing.runner import AttackRunner

RELEASES = sorted(Path(__file__).parent.glob("version-*"))
SOURCES = {"table": "rows.csv", "images": "photos"}
ACCURACIES = ("examples", "clean_accuracy", "certified_accuracy", "attacked_accuracy")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def figures(request, tmp_path):
    """Lay out a release's files beside their data; return the figures that it printed."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    write_table(tmp_path / "rows.csv")
    write_photographs(tmp_path / "photos")
    return json.loads((tmp_path / "figures.json").read_text())


def assert_same(found, stored, keys=ACCURACIES):
    assert {key: found[key] for key in keys} == {key: stored[key] for key in keys}
    assert found["certified_accuracy"] > 0


@pytest.mark.parametrize("name, seed", [("table", 3), ("images", 0)])
def test_the_same_seed_draws_the_same_splits(figures, tmp_path, name, seed):
    stored = load_file(tmp_path / "splits.safetensors")
    data = mg.load_data(tmp_path / SOURCES[name], seed=seed)
    assert torch.equal(data.test.inputs, stored[f"{name}.test.inputs"])
    for part in ("train", "validation", "test"):
        assert torch.equal(getattr(data, part).rows, stored[f"{name}.{part}.rows"])


@pytest.mark.parametrize("name", SOURCES)
def test_a_report_shows_the_stored_figures_without_the_data(figures, margrave, tmp_path, name):
    margrave("report", name)
    page = (tmp_path / name / "report.html").read_text(encoding="utf-8")
    assert f"{100 * figures[name]['certified_accuracy']:.1f}" in page
    assert "not rechecked" in page.lower()
    assert_same(json.loads((tmp_path / name / "results.json").read_text()), figures[name])


@pytest.mark.parametrize("name", SOURCES)
def test_a_run_is_judged_again_with_the_same_figures(figures, margrave, name):
    found = margrave("audit", name, "--data", SOURCES[name], "--effort", "quick", "--json").json
    assert_same(found, figures[name])


def test_an_interrupted_audit_goes_on(figures, margrave, tmp_path, monkeypatch):
    run, stages_found = AttackRunner.run, []

    def watched(runner, *arguments, **options):
        stages_found.append(list(runner.state.stages))
        return run(runner, *arguments, **options)

    monkeypatch.setattr(AttackRunner, "run", watched)
    flags = ("--data", "rows.csv", "--norm", "linf", "--radius", 0.4, "--seed", 5, "--json")
    found = margrave("audit", "interrupted-audit", *flags, "--resume").json
    assert_same(found, figures["interrupted-audit"])
    assert "Short APGD on each rival" in stages_found[0]
    assert not list((tmp_path / "interrupted-audit").rglob("*.progress"))


def test_a_sweep_resumes_without_training_again(figures, margrave, tmp_path):
    # Version 1 knows its data by the path alone, so the test moves that path along with the files.
    for path in (tmp_path / "sweep").glob("*/r*.*"):
        path.write_text(path.read_text().replace('"/data/', f'"{tmp_path.as_posix()}/'))
    stored = json.loads((tmp_path / "sweep" / "sweep.json").read_text())["rows"]
    flags = ("--grid", "model.dense_width=4,8", "--seeds", 1, "--effort", "quick", "--json")
    done = margrave("sweep", "sweep.toml", *flags, "--out", "sweep", "--resume")
    assert "Epoch" not in done.error
    for key in ACCURACIES[1:]:
        assert [row[key] for row in done.json["rows"]] == [row[key] for row in stored]


@pytest.mark.parametrize("name, seed", [("table", 3), ("images", 0)])
def test_an_export_is_certified_as_its_run_was(figures, margrave, name, seed):
    pytest.importorskip("onnxruntime")
    flags = ("--data", SOURCES[name], "--set", f"data.seed={seed}", "--effort", "quick", "--json")
    found = margrave("certify", f"{name}.onnx", *flags).json
    assert_same(found, figures[name], ACCURACIES[:3])


def test_a_foreign_models_folder_takes_more_judgements(figures, margrave, tmp_path):
    pytest.importorskip("onnxruntime")
    margrave("report", "judged")
    flags = ("--data", "rows.csv", "--set", "data.seed=3", "--effort", "quick", "--json")
    found = margrave("certify", "table.onnx", *flags, "--out", "judged").json
    assert_same(found, figures["table.onnx"], (*ACCURACIES, "hash"))
