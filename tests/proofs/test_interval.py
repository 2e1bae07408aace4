"""Intervals hold every sampled value, match hand arithmetic, and come first in a certificate."""

from fractions import Fraction

import pytest
import torch
from random_networks import WEIGHTS, draw_weights, random_network
from reference_models import two_unit_network
from torch import nn

import margrave as mg
from margrave.graph.tracing import trace
from margrave.graph.translation import translate
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.domain import Domain
from margrave.proofs.interval import IntervalBounds, boxes
from margrave.proofs.lipschitz.analysis import Analysis
from margrave.proofs.property import Property
from margrave.proofs.verifier import Query


def graph_of(model, shape):
    program = trace(model, torch.zeros(2, *shape, dtype=torch.float64), any_batch=False)
    return translate(program, shape, torch.float64)


def margins(analysis, domain, labels):
    classes = analysis.graph.nodes[-1].size
    claim = Property.robustness(labels, classes, torch.zeros(len(labels), dtype=torch.float64))
    wanted = labels[:, None] != torch.arange(classes)
    return IntervalBounds().verify(Query(IntermediateBounds(analysis), domain, claim, wanted)).lower


def test_the_worked_example():
    analysis = Analysis(graph_of(two_unit_network(), (2,)))
    domain = Domain.around(torch.tensor([[0.5, 0.4]]).double(), mg.Threat("linf", 0.1))
    *_, hidden, logits = boxes(analysis.graph, analysis.gains, domain)
    assert (hidden.centre - hidden.radius)[0].tolist() == pytest.approx([0.1, 0.2])
    assert (hidden.centre + hidden.radius)[0].tolist() == pytest.approx([0.5, 0.6])
    assert (logits.centre[0, 0] - logits.centre[0, 1] - logits.radius.sum()) == pytest.approx(-0.5)
    assert margins(analysis, domain, torch.tensor([0]))[0, 1] == pytest.approx(-0.1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_intervals_hold_sampled_values_on_random_networks(seed):
    model, shape = random_network(seed, classes=3)
    program = trace(model, torch.zeros(2, *shape, dtype=torch.float64), any_batch=False)
    proved = 0
    for draw, kind in enumerate(WEIGHTS):
        draw_weights(model, kind, 10 * seed + draw)
        graph = translate(program, shape, torch.float64)
        analysis, inputs = Analysis(graph), torch.rand(1, *shape, dtype=torch.float64)
        label = model(inputs.clone()).argmax(1)
        for radius in (1e-9, 1e-3, 0.4):
            domain = Domain.around(inputs, mg.Threat("linf", radius))
            shares = torch.rand(64, domain.anchor.shape[1], dtype=torch.float64)
            shares[:48] = shares[:48].round()
            points = domain.anchor + domain.low.lerp(domain.high, shares)
            found = boxes(graph, analysis.gains, domain)
            for box, values in zip(found, graph.values(points), strict=True):
                assert ((values - box.centre).abs() <= box.radius).all(), (kind, radius)
            logits, lower = model(points.view(-1, *shape)), margins(analysis, domain, label)
            assert (logits[:, label] - logits >= lower).all(), (kind, radius)
            proved += int((lower > 0).sum())
    assert proved


def test_rounding_is_charged_where_large_terms_cancel():
    """In float64 the first logit is 1e17 + 1 - 1e17 = 0, and the margin of class 1 seems 0.5."""
    model = (
        nn.Sequential(nn.Linear(1, 3), nn.ReLU(), nn.Linear(3, 2)).double().requires_grad_(False)
    )
    model[0].weight.zero_(), model[0].bias.copy_(torch.tensor([1e17, 1, 1e17], dtype=torch.float64))
    model[2].weight.copy_(torch.tensor([[1.0, 1, -1], [0, 0, 0]]))
    model[2].bias.copy_(torch.tensor([0, 0.5]))
    domain = Domain.around(torch.zeros(1, 1).double(), mg.Threat("linf", 0.1))
    lower = margins(Analysis(graph_of(model, (1,))), domain, torch.tensor([1]))
    assert lower[0, 0].item() <= Fraction(1, 2) - (Fraction(1e17) + 1 - Fraction(1e17))


@pytest.mark.parametrize("effort", ["quick", "default"])
@pytest.mark.parametrize("classes", [3, 70])
def test_intervals_prove_just_the_robust_examples_of_a_linear_model(effort, classes):
    model, threat = nn.Linear(20, classes).requires_grad_(False), mg.Threat("linf", 0.1 / classes)
    model.weight[:, 2:] /= 10  # Such uneven rows suit intervals, and not the l2 bound.
    inputs = 0.1 + 0.8 * torch.rand(200, 20)
    model.bias -= model(inputs).mean(0)
    top, labels = model(inputs).max(1)
    loss = threat.radius * (model.weight[labels, None] - model.weight).abs().sum(2)
    robust = (top[:, None] - model(inputs) >= loss).all(1)
    result = mg.certify(model, (inputs, labels), threat, effort=effort)
    assert torch.equal(result.certified, robust)
    assert set(result.method) == {"global", "interval", "none"}
    by_global_bound = (result.global_radii > threat.radius).double().mean()
    assert result.global_certified_accuracy == pytest.approx(by_global_bound)
    assert (result.radii[robust] >= threat.radius).all()


@pytest.mark.parametrize(("effort", "most"), [("quick", 17), ("complete", 100)])
def test_hopeless_intervals_end_after_a_few_examples(monkeypatch, effort, most):
    layers = [each for _ in range(4) for each in (nn.Linear(32, 32), nn.ReLU())]
    model, inputs = nn.Sequential(*layers, nn.Linear(32, 3)), torch.rand(100, 32)
    draw_weights(model, "normal", 0)
    seen, verify = [], IntervalBounds.verify
    monkeypatch.setitem(mg.certificates.schedule.STAGES, effort, ())
    monkeypatch.setattr(
        IntervalBounds, "verify", lambda self, q: seen.append(len(q.wanted)) or verify(self, q)
    )
    mg.certify(model, (inputs, model(inputs).argmax(1)), mg.Threat("l2", 3), effort=effort)
    assert most - 1 <= sum(seen) <= most


def test_a_vacuous_global_bound_is_no_warning_where_intervals_prove():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    model[0].weight.fill_(1000), model[0].bias.fill_(-900)
    model[2].weight.copy_(torch.tensor([[0, 0], [1, 1]]))
    model[2].bias.copy_(torch.tensor([1, 0]))
    result = mg.certify(model, (torch.tensor([[0.1]]), [0]), mg.Threat("linf", 0.5), effort="quick")
    assert result.vacuous and result.method == ("interval",)
    assert not any("vacuous" in warning for warning in result.warnings)
