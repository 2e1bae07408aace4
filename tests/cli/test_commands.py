import json
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
from small_runs import small_recipe

import margrave as mg
from margrave.certificates.radii import Prover

QUICK = ("--effort", "quick", "--limit", 20)


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "small.toml"
    values = small_recipe("crm", train__limit="unset", optimizer__lr=0.02, threat__radius=0.1)
    path.write_text(tomli_w.dumps(values.values()))
    return path


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["--version"]])
def test_help_does_not_load_torch(arguments):
    code = "import sys; sys.modules['torch'] = None; from margrave.cli.main import main; main()"
    assert "margrave" in subprocess.check_output(
        [sys.executable, "-c", code, *arguments], text=True
    )


def test_run_prints_three_accuracies_and_leaves_a_whole_folder(margrave, recipe):
    output = margrave("run", recipe).output
    for words in ("Clean accuracy", "Certified accuracy", "Attacked accuracy", "report.html"):
        assert words in output
    folder = Path("runs/small")
    for name in ("run.json", "results.json", "environment.json"):
        assert json.loads((folder / name).read_text())["version"] >= 1
    stored = json.loads((folder / "results.json").read_text())
    assert (
        0 < stored["certified_accuracy"] <= stored["attacked_accuracy"] <= stored["clean_accuracy"]
    )

    assert margrave("train", recipe, "--json").json["folder"] == str(Path("runs/small-2"))
    margrave("report", folder, "runs/small-2")
    assert "small-2" in Path("report.html").read_text()


def test_a_run_remembers_its_data_and_threat_and_keeps_every_judgement(margrave, recipe):
    margrave("train", recipe, "--out", "run")
    own = margrave("certify", "run", "--effort", "quick", "--json").json
    data = mg.load_data("digits")
    expected = mg.certify(mg.load("run"), data.test, mg.Threat("l2", 0.1), effort="quick")
    assert own["certified_accuracy"] == expected.certified_accuracy

    other = margrave("audit", "run", "--norm", "linf", "--radius", "8/255", *QUICK, "--json").json
    assert (other["radius"], other["audited_examples"]) == (8 / 255, 20)
    margrave("certify", "run", *QUICK, "--require", 0.01)
    assert (
        "below" in margrave("certify", "run", *QUICK, "--radius", 3, "--require", 0.5, code=3).error
    )
    stored = json.loads(Path("run/results.json").read_text())
    assert stored["certified_accuracy"] == own["certified_accuracy"]
    assert len(stored["judgements"]) == 5


def test_a_model_that_cannot_be_bounded_is_still_audited(margrave):
    Path("vit.toml").write_text(tomli_w.dumps(small_recipe("specformer").values()))
    assert margrave("run", "vit.toml", "--json").json["certified_accuracy"] is None
    assert "audit" in margrave("certify", "runs/vit", code=2).error


def test_a_broken_certificate_has_its_own_exit_code(margrave, recipe, monkeypatch):
    margrave("train", recipe, "--out", "run")
    honest = Prover.radii
    monkeypatch.setattr(Prover, "radii", lambda *arguments: 50 * honest(*arguments))
    assert "certified" in margrave("audit", "run", *QUICK, code=4).error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "digitz"], "'digits'"),
        (["run", "ＤＩＧＩＴＳ"], "Did you mean 'digits'"),
        (["run", "missing.toml"], "missing.toml"),
        (["run", "--data", "missing"], "missing"),
        (["run", "--radius", "-1"], "threat.radius"),
        (["run", "--radius", "nan"], "threat.radius"),
        (["run", "--radius", "1/0"], "36/255"),
        (["run", "--norm", "l3"], "threat.norm"),
        (["run", "--effort", "hard"], "effort"),
        (["run", "--require", "60"], "--require"),
        (["run", "--device", "tpu"], "tpu"),
        (["run", "--set", "epochs"], "key=value"),
        (["run", "--set", "train.epocs=1"], "'train.epochs'"),
        (["run", "--set", "trian.epochs=1"], "'train'"),
        (["run", "--set", "train.epochs=0"], "train.epochs"),
        (["run", "--set", "model.widht=8"], "'width'"),
        (["run", "--set", "model.layer=brno"], "'bro'"),
        (["run", "--set", "data.augment.flp=true"], "'data.augment.flip'"),
        (["run", "--set", "optimizer.lr=nan"], "lr"),
        (["run", "--set", "objective.terms.fit.ofset=1"], "'offset'"),
        (["run", "--set", "objective.adversary.name=pgd"], "No term uses"),
        (["run", "--set", "version=2"], "Upgrade"),
        (["certify", "missing"], "missing"),
        (["report", "missing"], "not a run folder"),
        (["sweep", "digits", "--grid", "train.epochs=1,-1"], "train.epochs"),
        (["recipes", "mnst"], "'mnist'"),
    ],
)
def test_bad_input_gets_a_short_error_and_writes_nothing(margrave, arguments, cause):
    error = margrave(*arguments, code=2).error
    assert cause in error
    assert len(error.splitlines()) <= 3
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["model.safetensors", "run.json"])
def test_a_truncated_file_is_named(margrave, recipe, name):
    margrave("train", recipe, "--out", "run", "--set", "train.limit=33")
    path = Path("run", name)
    path.write_bytes(path.read_bytes()[:-20])
    assert name in margrave("certify", "run", code=2).error


def test_a_sweep_sums_up_its_runs_and_resumes_without_repeating_them(margrave, recipe):
    command = ["sweep", recipe, "--grid", "model.widths=[4],[8]", "--out", "sweep", "--limit", 8]
    command += ["--set", "train.limit=66", "--set", "train.epochs=1"]
    assert "| [8] |" in margrave(*command, "--seeds", 1).output
    assert "--resume" in margrave(*command, code=2).error
    resumed = margrave(*command, "--seeds", 2, "--resume", "--json")
    assert resumed.error.count("Epoch 1/1") == 2
    row = resumed.json["rows"][1]
    first, second = (
        json.loads(Path("sweep", run, "results.json").read_text())["clean_accuracy"]
        for run in row["runs"]
    )
    expected = {"mean": (first + second) / 2, "spread": abs(first - second) / 2**0.5}
    assert row["clean_accuracy"] == pytest.approx(expected)
    assert "<img" in Path("sweep/report.html").read_text()
