"""An export's radius and constants are true of the file's own output."""

import math

import pytest
import torch
from output_heads import CLASSES, DISTANCES, INPUTS, PROVABLE, binary
from random_networks import Function
from torch import nn

import margrave as mg
from margrave.certificates.radii import Prover
from margrave.exporting.radius import WithRadius, constants
from margrave.proofs.lipschitz.pairs import MOST_CLASSES_TABLED

THREAT = mg.Threat("l2", 0.1, box=None)
GAPS = torch.tensor([[math.nan, 0], [0, math.inf], [-math.inf, 0], [3e38, 3e38]])


def opened(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return lambda x: tuple(map(torch.from_numpy, session.run(None, {"inputs": x.numpy()})))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_a_shipped_sigmoid_has_true_radii_and_none_for_a_gap(tmp_path, suffix):
    model = binary(torch.sigmoid, 20.0)
    path = tmp_path / f"model{suffix}"
    mg.export(model, (2,), path, threat=THREAT, radius_output=True)
    outputs, radii = opened(path)(torch.cat([INPUTS, GAPS]))
    assert torch.allclose(outputs[:4], model(INPUTS), atol=1e-6)
    assert radii.tolist() == pytest.approx([*DISTANCES, 0, 0, 0, 0], rel=1e-5)


@pytest.mark.parametrize(
    "name", ["softmax", "tanh", "clamp", "log-sigmoid", "first of a softmax", "both sides"]
)
def test_each_head_has_true_radii_and_constants(name):
    model = binary(PROVABLE[name])
    prover = Prover(model, (2,), THREAT)
    assert WithRadius(model, prover)(INPUTS)[1].tolist() == pytest.approx(DISTANCES, rel=1e-5)

    stated = constants(prover)
    # Along the weight vector, from one side of the boundary to the other.
    path = torch.linspace(-3, 3, 601, dtype=torch.float64)[:, None] * torch.tensor([0.6, 0.8])
    outputs = model.double()(path).detach().view(601, -1)
    changes = outputs.diff(dim=0) / 0.01
    assert 0.7 < changes.norm(dim=1).max() / stated["lipschitz_bound"] <= 1 + 1e-6
    leads = changes if outputs.shape[1] == 1 else changes.diff(dim=1)
    assert 0.7 < leads.abs().max() / stated["slopes"][0][1] <= 1 + 1e-6
    if outputs.shape[1] == 1:
        assert torch.equal(model(INPUTS.double()).view(-1) > stated["boundary"], CLASSES.bool())


def test_a_log_softmax_moves_further_than_its_logits():
    model = nn.Sequential(nn.Linear(1, 9, bias=False), nn.LogSoftmax(1))
    model[0].weight.data = torch.eye(9, 1)
    prover = Prover(model, (1,), THREAT)
    stated, inputs = constants(prover), torch.tensor([[200.0], [201.0]])
    assert math.sqrt(8) == pytest.approx(model(inputs).diff(dim=0).norm().item())
    assert math.sqrt(8) < stated["lipschitz_bound"] < 3.01
    assert stated["slopes"][0][1] == pytest.approx(1)
    assert WithRadius(model, prover)(inputs)[1].tolist() == pytest.approx([200, 201])


def test_a_gap_that_the_model_swallows_has_radius_zero():
    model = nn.Sequential(nn.Hardtanh(), nn.Linear(2, 3))
    outputs, radii = WithRadius(model, Prover(model, (2,), THREAT))(GAPS)
    assert outputs[1:].isfinite().all() and radii[:3].tolist() == [0, 0, 0] and radii[3] > 0


def test_many_classes_need_one_slope_each():
    model, inputs = nn.Linear(16, MOST_CLASSES_TABLED + 1), torch.randn(8, 16)
    prover = Prover(model, (16,), THREAT)
    shipped = WithRadius(model, prover)
    with torch.no_grad():
        shares = shipped(inputs)[1] / prover.radii(prover.margins(inputs), prover.constants).amin(1)
    assert (
        shipped.slopes.shape == (MOST_CLASSES_TABLED + 1,) and constants(prover)["slopes"] is None
    )
    assert ((shares > 0.3) & (shares < 1)).all()


def test_a_kink_before_the_sigmoid_does_not_stretch_the_radius():
    # The boundary is at x = -9. Beyond x = -10 the sigmoid's input falls three times as fast.
    model = Function(lambda x: (nn.functional.leaky_relu(x + 10, 3.0) - 1).sigmoid())
    radii = WithRadius(model, Prover(model, (1,), THREAT))(torch.tensor([[-20.0], [0.0]]))[1]
    assert ((radii > 0) & (radii <= torch.tensor([11, 9]))).all()


def test_a_scaled_sigmoid_is_measured_from_its_own_boundary():
    # 0.98 · sigmoid(100 x) is 1/2 where 100 x = log(50 / 48).
    model = Function(lambda x: 0.98 * (100 * x).sigmoid())
    radius = WithRadius(model, Prover(model, (1,), THREAT))(torch.tensor([[5e-4]]))[1].item()
    assert radius == pytest.approx(5e-4 - math.log(50 / 48) / 100, rel=0.01)


def test_a_shifted_clamp_is_measured_from_its_own_boundary():
    # The clamp's input is -1/2 at the boundary, where that of a usual clamp is +1/2.
    model = Function(lambda x: (1e4 * x).clamp(-1, 0) + 1)
    radius = WithRadius(model, Prover(model, (1,), THREAT))(torch.tensor([[-7e-5]]))[1].item()
    assert radius == pytest.approx(2e-5, rel=0.01)
