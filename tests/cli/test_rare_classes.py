"""A claims table with a rare class, from the command line."""

import json

import pytest
import torch
from messy_tables import as_saved, claims
from scipy.stats import binomtest
from torch import nn
from typer.testing import CliRunner

import margrave as mg
from margrave.cli.gates import held_against
from margrave.cli.main import app
from margrave.cli.options import Gate
from margrave.core.errors import InputError
from margrave.objectives import Fit, Objective


def command(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout), result.stderr


def test_a_rare_class_is_balanced_thresholded_certified_and_gated(tmp_path):
    table, out = tmp_path / "claims.csv", tmp_path / "run"
    as_saved(claims(900)).to_csv(table, index=False)
    sets = ["data.label=fraud", "train.epochs=6", "train.false_alarms=0.2", "threat.frozen=[age]"]
    sets += ['threat.limits.amount=["-10%",inf]', "threat.radius=0.2"]
    _, said = command("train", "--data", table, "--out", out, *(f"--set={each}" for each in sets))
    assert "weighs the classes equally" in said

    inputs, labels = mg.load_data(table, label="fraud").validation
    alarms = mg.load(out)(inputs).argmax(1)[labels == 0]
    assert alarms.sum() == len(alarms) // 5

    plain, _ = command("certify", out, "--effort", "quick", "--require-each", "0.2")
    no, yes = plain["by_class"].values()
    assert "frozen: age" in plain["rules"]
    assert plain["balanced_accuracy"] == (no["clean_accuracy"] + yes["clean_accuracy"]) / 2 > 0.65

    more = "--effort", "quick", "--set", "threat.categories=1", "--require-each", "0.99"
    swapped, said = command("certify", out, *more, code=3)
    assert swapped["threat_identity"] != plain["threat_identity"]
    assert 0 < swapped["certified_accuracy"] < plain["certified_accuracy"]
    assert "of the class 'yes'" in said


def test_confidence_gates_on_the_lower_end_of_each_class():
    by_class = {
        "no": {"examples": 900, "certified_accuracy": 0.8},
        "yes": {"examples": 10, "certified_accuracy": 0.8},
    }
    lower = binomtest(8, 10).proportion_ci(0.9, "wilson").low

    def missed(*gate):
        return held_against(Gate(None, *gate), {"by_class": by_class}, "certified")[0]

    assert missed(0.8)["met"]
    assert missed(lower - 1e-6, 0.9)["met"]
    assert missed(lower + 1e-6, 0.9)["missed_classes"] == ["yes"]
    by_class["unseen"] = {"examples": 0, "certified_accuracy": None}
    assert missed(0.1)["missed_classes"] == ["unseen"]
    with pytest.raises(InputError, match="needs --require"):
        Gate(confidence=0.95)


def test_a_balanced_epoch_shows_each_class_equally_often():
    seen = []

    def watch(step):
        seen.append(step.labels)
        return Fit()(step)

    examples = torch.rand(100, 2), (torch.arange(100) < 10).long()
    settings = {"objective": Objective([watch]), "epochs": 1, "batch_size": 30, "balance": True}
    mg.train(nn.Linear(2, 2), examples, mg.Threat("l2", 0.1), **settings)
    assert torch.cat(seen[1:]).bincount().tolist() == [45, 45]


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Linear(2, 3), "two classes"), (nn.Linear(2, 2, False), "has none")]
)
def test_a_threshold_that_cannot_be_folded_is_refused_before_training(model, message):
    examples = torch.rand(100, 2), torch.arange(100) % 2
    with pytest.raises(InputError, match=message):
        mg.train(model, examples, mg.Threat("l2", 0.1), false_alarms=0.1)
