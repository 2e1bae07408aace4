"""Local bounds never pass the true minimum, and match plain CROWN where that applies."""

import itertools
import os

import pytest
import torch
from random_networks import WEIGHTS, Function, draw_weights, max_min, random_network
from torch import nn

from margrave import Threat
from margrave.graph.capture import capture
from margrave.proofs.crown.alpha_crown import AlphaCROWN
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.crown.receptive_fields import ReceptiveFields
from margrave.proofs.domain import Domain
from margrave.proofs.lipschitz.analysis import Analysis
from margrave.proofs.sdp.sdp_crown import SDPCROWN
from margrave.proofs.sdp.semidefinite import Semidefinite

CASES = int(os.environ.get("MARGRAVE_ARCHITECTURES", "12"))
FAR = 10


def relaxed(graph, inputs, threat, operations=1e12):
    return IntermediateBounds(Analysis(graph)).relax(Domain.around(inputs, threat), operations)[0]


def optimised(verifier, network, rows, steps, needed=0.0):
    return verifier(0, steps).search(network, rows, torch.full((len(rows),), needed).double())


def semidefinite_bound(network, row, needed, steps):
    return Semidefinite(0, steps).search(network, row[None], row.new_tensor([needed])).item()


def inside(changes, point, threat):
    shrink = (threat.radius / threat.size(changes)).clamp(max=1)
    return (point + changes * shrink.view(-1, *[1] * point.ndim)).clamp(*threat.limits(point))


def searched(model, point, row, threat):
    """Return the least of ``row · f`` on a full grid, or in more dimensions by gradient steps."""
    size = point.numel()
    if size <= 3:
        axis = torch.linspace(-1, 1, (0, 2001, 81, 21)[size], dtype=torch.float64)
        changes = torch.cartesian_prod(*[axis] * size).view(-1, *point.shape)
        return (model(inside(threat.radius * changes, point, threat)) @ row).min()
    points = inside(torch.randn(32, *point.shape, dtype=torch.float64), point, threat)
    for step in range(15):
        values = model(points.requires_grad_().clone()) @ row
        slope = torch.autograd.grad(values.sum(), points)[0].nan_to_num()
        slope = slope.sign() if threat.norm == "linf" else slope
        slope = slope / threat.size(slope).clamp(min=1e-300).view(-1, *[1] * point.ndim)
        points = inside(points.detach() - point - slope * threat.radius * 0.8**step, point, threat)
    return (model(points) @ row).min()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("exhaustive", [True, False])
@pytest.mark.parametrize("seed", range(CASES))
def test_no_search_goes_below_a_bound(seed, exhaustive):
    shapes = [(1,), (2,), (3,), (1, 3), (2, 1, 1)]
    model, shape = random_network(5000 + seed, shapes[seed % 5] if exhaustive else None, classes=3)
    draw_weights(model, (*WEIGHTS, *["normal"] * 4)[seed % 9], seed)
    graph = capture(model, shape)
    model.requires_grad_(False)
    for norm, radius, box in [("l2", 0.7, (0, 1)), ("l2", 0.05, None), ("linf", 0.2, (0, 1))]:
        threat = Threat(norm, radius, box=box)
        points = (1.4 * torch.rand(2, *shape, dtype=torch.float64) - 0.2).clamp(0, 1)
        rows = torch.randn(2, 3, dtype=torch.float64)
        clean = (graph(points) * rows).sum(1)
        truth = torch.stack(
            [searched(model, *each, threat) for each in zip(points, rows, strict=True)]
        )
        truth = truth - clean + 1e-12 * graph(points).norm()
        network = relaxed(graph, points, threat)
        rough = relaxed(graph, points, threat, 0)
        # A bound far below the global one would be true but useless.
        floor = -FAR * Analysis(graph).bounds()[-1] * network.domain.reach * rows.norm(dim=1) - 1e-6
        for bounds in (
            network.lowest(graph.last, rows[:, None])[:, 0],
            optimised(AlphaCROWN, network, rows, 6),
            optimised(SDPCROWN, network if seed % 2 else rough, rows, 12),
        ):
            assert (bounds <= truth).all() and (bounds > floor).all()
        assert semidefinite_bound(network.take([0]), rows[0], float(truth[0]), 12) <= truth[0]


def test_a_relu_is_bounded_by_its_chord():
    # On [-1, 3] the chord is 3(z + 1)/4, so relu(z) - z/2 is at most 3/2: 1 above its value at 1.
    graph = capture(Function(lambda x: x.relu() - x / 2), (1,))
    network = relaxed(graph, torch.ones(1, 1).double(), Threat("linf", 2, box=None))
    bounds = network.lowest(graph.last, torch.tensor([[[-1.0], [1.0]]]).double())
    assert bounds[0].tolist() == pytest.approx([-1, -1])
    # The lower line z/2 is best for the minimum, which is 1/2 below.
    best = optimised(AlphaCROWN, network, torch.ones(1, 1).double(), 60)
    assert -0.52 < best <= -0.5


def test_the_box_limits_an_l2_change():
    # The first entry can fall by 0.3 only, which leaves 0.4 for the second.
    ball = Domain.around(torch.tensor([[0.3, 0.9]]).double(), Threat("l2", 0.5))
    assert ball.lowest(torch.tensor([[[2.0, 1.0]]]).double()).item() == pytest.approx(-1.0)
    assert ball.lowest(torch.zeros(1, 1, 2).double()).item() == pytest.approx(0)


def plain_crown(layers, point, radius, rows):
    def lowest(depth, rows, offset):
        for layer, (low, high) in zip(layers[:depth][::-1], ranges[:depth][::-1], strict=True):
            chord = high.relu() / (high.relu() - low.clamp(max=0))
            offset = offset - rows.clamp(max=0) @ (chord * low.clamp(max=0))
            rows = rows.clamp(min=0) * (high > -low) + rows.clamp(max=0) * chord
            rows, offset = rows @ layer.weight, offset + rows @ layer.bias
        return rows @ point + offset - radius * rows.abs().sum(1)

    ranges = []
    for depth, layer in enumerate(layers[:-1]):
        weight, bias = layer.weight, layer.bias
        ranges.append((lowest(depth, weight, bias), -lowest(depth, -weight, -bias)))
    return lowest(len(ranges), rows @ layers[-1].weight, rows @ layers[-1].bias)


@torch.no_grad()
def test_bounds_are_those_of_plain_crown_or_better():
    layers = [nn.Linear(n, m).double() for n, m in itertools.pairwise([10, 30, 30, 30, 4])]
    model = nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1])
    graph, point, rows = capture(model, (10,)), torch.rand(1, 10).double(), torch.eye(4).double()
    network = relaxed(graph, point, Threat("linf", 0.1, box=None))
    ours = model(point) + network.lowest(graph.last, rows[None])
    assert (ours >= plain_crown(layers, point[0], 0.1, rows) - 1e-9).all()


def test_receptive_fields_give_the_same_ranges_as_the_whole_graph(monkeypatch):
    block = nn.Sequential(nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=2), nn.PReLU(6))
    model = nn.Sequential(
        *(nn.Conv2d(2, 6, 3, padding=1, padding_mode="reflect"), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(Function(lambda x, f: x + f(x), block), nn.Tanh(), nn.Conv2d(6, 3, 2, 2, 1), nn.ReLU()),
    )
    graph, points = capture(model, (2, 12, 10)), torch.rand(2, 2, 12, 10).double()
    assert len(ReceptiveFields(graph).covering(graph.last - 1)) == 12
    with_fields = relaxed(graph, points, Threat("linf", 0.03))
    monkeypatch.setattr(ReceptiveFields, "covering", lambda self, target: [])
    for index, relaxation in relaxed(graph, points, Threat("linf", 0.03)).relaxations.items():
        torch.testing.assert_close(with_fields.relaxations[index].low, relaxation.low)
        torch.testing.assert_close(with_fields.relaxations[index].high, relaxation.high)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(1.5), Function(max_min)])
def test_the_semidefinite_bound_closes_much_of_the_gap_to_a_search(activation):
    block = nn.Sequential(nn.Linear(16, 16), activation, nn.Linear(16, 16))
    residual = Function(lambda x, f: x + f(x), block)
    model = nn.Sequential(nn.Linear(30, 16), activation, residual, activation, nn.Linear(16, 1))
    graph, threat = capture(model.double(), (30,)), Threat("l2", 0.7, box=None)
    point, row = torch.rand(1, 30).double(), torch.ones(1).double()
    network = relaxed(graph, point, threat)
    truth = (searched(model, point[0], row, threat) - model(point)).item()
    linear = network.lowest(graph.last, row[None, None]).item()
    assert (linear + truth) / 2 < semidefinite_bound(network, row, (linear + 3 * truth) / 4, 40)
    assert semidefinite_bound(network, row, truth, 40) <= truth


def test_the_l2_term_gains_on_the_global_bound_of_an_orthogonal_network():
    layers = [nn.Linear(n, m).double() for n, m in itertools.pairwise([40, 16, 16, 16, 1])]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    model = nn.Sequential(*[each for layer in layers for each in (layer, Function(max_min))][:-1])
    graph, threat = capture(model, (40,)), Threat("l2", 1.0)
    points, rows = (torch.rand(4, 40) < 0.3).double(), torch.ones(4, 1).double()
    network = relaxed(graph, points, threat, 0)
    bounds = optimised(SDPCROWN, network, rows, 150, -0.8)
    truth = torch.stack([searched(nn.Sequential(model), x, rows[0], threat) for x in points])
    assert (bounds > -0.95).all() and (bounds <= truth - model(points)[:, 0]).all()
