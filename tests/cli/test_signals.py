"""Three-channel signals need no setting."""

import json

import numpy as np
import pytest
import torch

import margrave as mg
from margrave.cli.planning import plan_training
from margrave.models.signals import bronet1d
from margrave.recipes.building import build_data


def vibrations(count, length=64):
    """Return (count, length, 3) waves of any phase, in unlike units. The class is the pitch."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    angles = (0.3 + 0.6 * labels)[:, None, None] * np.arange(length)[:, None]
    waves = np.sin(angles + rng.uniform(0, 7, (count, 1, 3))) + rng.normal(
        0, 0.3, (count, length, 3)
    )
    return (waves * [1, 100, 0.01] + [0, 500, 0]).astype(np.float32), labels


@pytest.mark.parametrize(
    ("shape", "layout", "read", "loaded", "model"),
    [
        ((64, 3), None, (3, 64), (64, 3), "bronet1d"),
        ((8, 32), None, (8, 32), (1, 8, 32), "bronet1d"),
        ((8, 31), None, (1, 8, 31), (1, 8, 31), "bronet"),
        ((8, 32), "image", (1, 8, 32), (1, 8, 32), "bronet"),
        ((9, 8), "signal-channels-last", (8, 9), (1, 9, 8), "bronet1d"),
    ],
)
def test_the_longer_axis_is_time(tmp_path, capsys, shape, layout, read, loaded, model):
    np.savez(path := tmp_path / "s.npz", x=torch.randn(20, *shape), y=np.arange(20) % 2)
    given = {"data.layout": layout} if layout else {}
    _, recipe, data = plan_training(None, {"data.source": str(path), **given})
    assert (data.input_shape, recipe.model.name) == (read, model)
    assert ("data.layout=" in capsys.readouterr().err) == (layout is None)
    assert build_data(recipe).input_shape == read and mg.load_data(path).input_shape == loaded


def test_the_bound_of_the_network_holds_and_is_tight():
    model = bronet1d((3, 37), 2, width=8, dense_width=4).eval()
    assert mg.lipschitz_bound(model[:-1], (3, 37)).value == pytest.approx(1, abs=0.01)
    slopes = torch.autograd.functional.jacobian(model[:-1], torch.randn(1, 3, 37)).reshape(4, -1)
    assert 0.1 < torch.linalg.matrix_norm(slopes, 2) <= 1 + 1e-5


def test_signals_are_trained_certified_and_predicted(margrave, tmp_path):
    inputs, labels = vibrations(100)
    np.savez(tmp_path / "s.npz", x=inputs, y=labels)
    np.save(tmp_path / "new.npy", inputs[:6])
    margrave("train", "--data", "s.npz", "--out", "run", "--set", "train.epochs=15")
    certified = margrave("certify", "run", "--effort", "quick", "--json").json
    assert certified["certified_accuracy"] > 0.5
    scale = json.loads((tmp_path / "run" / "run.json").read_text())["threat"]["scale"]
    assert np.allclose(scale, inputs.std((0, 1))[:, None], rtol=0.05)
    answers = mg.predict(tmp_path / "run", tmp_path / "new.npy")["predictions"]
    assert [row["label"] for row in answers] == labels[:6].tolist()
    margrave("audit", "run", "--effort", "quick", "--radius", 20, "--limit", 2)
    assert "<polyline" in (tmp_path / "run" / "report.html").read_text("utf-8")
