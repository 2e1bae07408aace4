"""The estimate that spares linear bounds where they could not succeed."""

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.certificates import forecast
from margrave.certificates.forecast import forecast_loss
from margrave.certificates.intervals import IntervalStage
from margrave.certificates.prove import prove
from margrave.certificates.schedule import ROUND, Stage, _pays
from margrave.data.split import as_split
from margrave.graph.capture import capture
from margrave.proofs.crown.crown import CROWN
from margrave.proofs.domain import Domain


@pytest.fixture
def many_draws(monkeypatch):
    monkeypatch.setattr(forecast, "DRAWS", 20001)


def estimated(model, point, threat):
    graph = capture(model, point.shape[1:])
    return forecast_loss(graph, Domain.around(point, threat), int(model(point).argmax()))


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_a_linear_model_loses_the_dual_norm(many_draws, norm, dual):
    torch.manual_seed(0)
    model, point = nn.Linear(30, 2).requires_grad_(False), torch.full((1, 30), 0.5)
    exact = 0.1 * model.weight.diff(dim=0).norm(dual) / model(point).diff().abs()
    assert estimated(model, point, mg.Threat(norm, 0.1)) == pytest.approx(float(exact), rel=0.04)


def test_an_unstable_relu_lies_between_its_chord_and_a_parallel_line(many_draws):
    """On [-0.1, 0.3] the lower line is 0.75 x, so the margin of 0.2 falls to 0.1 - 0.075."""
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2))
    values = [[[1.0]], [-0.4], [[1.0], [0.0]], [0.1, 0.0]]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, values), strict=True)))
    found = estimated(model, torch.tensor([[0.5]]), mg.Threat("linf", 0.2))
    assert found == pytest.approx(0.175 / 0.2, rel=0.04)


def test_a_pool_counts_as_its_tangent(many_draws):
    model = nn.Sequential(nn.MaxPool1d(2), nn.Flatten())
    point = torch.tensor([[[0.8, 0.5, 0.2, 0.4]]])
    assert estimated(model, point, mg.Threat("linf", 0.1)) == pytest.approx(0.5, rel=0.04)


@pytest.mark.parametrize(
    ("radius", "effort", "spared"),
    [(0.1, "default", True), (0.1, "complete", False), (1e-4, "default", False)],
)
def test_only_hopeless_bounds_are_spared(radius, effort, spared):
    torch.manual_seed(0)
    blocks = [each for _ in range(10) for each in (nn.Linear(48, 48), nn.ReLU())]
    for layer in blocks[::2]:
        nn.init.kaiming_normal_(layer.weight)
    model, inputs = nn.Sequential(*blocks, nn.Linear(48, 2)), torch.rand(4, 48)
    split = as_split((inputs, model(inputs).argmax(1)))
    steps = [IntervalStage(), Stage(CROWN(operations=1e9))]
    found = prove(model, split, mg.Threat("linf", radius), steps, effort=effort)
    assert any("An estimate puts" in each for each in found.warnings) == spared
    assert bool(found.certified.all()) == (radius < 0.01)


def test_under_l2_a_feature_moves_no_further_than_its_box(many_draws):
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[1.0], [0]]), "bias": torch.zeros(2)})
    found = estimated(model, torch.tensor([[0.5]]), mg.Threat("l2", 500, box=(0.4, 0.6)))
    assert found == pytest.approx(0.1 / 0.5, rel=0.04)


def test_bounds_are_not_spared_where_intervals_come_near():
    """Each ReLU's output lies in [0, 0.1] by intervals, but the parallel lines drift apart.

    Intervals miss only because they count a linear path twice, which cancels.
    """

    class Folding(nn.Module):
        def forward(self, inputs):
            value = inputs[:, :1] - 0.5
            for _ in range(12):
                value = (0.1 - 40 * value.relu()).relu() - 0.0976
            passed = inputs[:, 1:]
            cancelled = 2 * ((passed + 1).relu() - (passed + 2).relu() + 1)
            return torch.cat([0.2 + value + cancelled, 0 * value], 1)

    model, point, threat = Folding(), torch.tensor([[0.5, 0.5]]), mg.Threat("linf", 0.1)
    assert estimated(model, point, threat.at(0.05)) > 200
    steps = [IntervalStage(), Stage(CROWN(operations=1e9))]
    found = prove(model, as_split((point, [0])), threat, steps)
    assert found.vacuous and found.method == ("linear",)


@pytest.mark.parametrize(
    ("later", "pays"),
    [([3.1] * 3, False), ([2.9] * 3, True), ([2.1] * 7, False), ([1.9] * 7, True)],
)
def test_a_lone_first_proof_does_not_keep_a_stage_going(later, pays):
    assert _pays(torch.tensor([0.0, *later]), 4, ROUND) == pays
