"""Points lie within the threat of the input as it was given, and exactly inside the box."""

import itertools

import pytest
import torch
from torch import nn

from margrave.threats.threat import Threat

TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def sizes(points, inputs, threat):
    changes = (points.double() - inputs.double()) / torch.tensor(threat.scale or 1.0).double()
    return changes.norm(2 if threat.norm == "l2" else torch.inf, dim=1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("given", "kept"), list(itertools.product(TYPES, TYPES)))
def test_projections_are_inside_and_reach_the_edge(norm, given, kept):
    inputs = (0.102 + 0.596 * torch.rand(300, 5, dtype=torch.float64)).to(given)
    threat = Threat(norm, 0.0437, box=(0.1, 0.7), scale=(1, 2, 0.5, 1, 1.25))
    region = threat.region(inputs, dtype=kept)
    for nearest in (False, True):
        points = region.project(inputs + torch.randn(300, 5), nearest=nearest)
        reach = sizes(points, inputs, threat)
        assert points.dtype == kept and 0.9 * threat.radius < reach.max() <= threat.radius
        assert points.double().min() >= 0.1 and points.double().max() <= 0.7


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("given", "weights"), [(torch.float32, torch.bfloat16), (torch.float64, torch.float32)]
)
def test_an_attack_keeps_the_inputs_type_whatever_the_model_s(attack, norm, given, weights):
    model, inputs = nn.Linear(4, 3).to(weights), 0.3 * torch.rand(40, 4, dtype=given)
    threat = Threat(norm, 0.011, box=(0, 0.3))
    points = attack(model, inputs, model(inputs.to(weights)).argmax(1), threat)
    assert points.dtype == given and points.min() >= 0 and points.double().max() <= 0.3
    assert 0.5 * threat.radius < sizes(points, inputs, threat).max() <= threat.radius


def test_the_ends_of_a_box_round_inwards():
    low, high = Threat("l2", 1, box=(0.7, [0.8, torch.inf])).inner_limits(torch.zeros(1).bfloat16())
    assert low.item() == 180 / 256 and high.tolist() == [204 / 256, torch.inf]


def test_a_feature_fixed_at_a_value_that_floats_lack_stays_as_given():
    inputs, threat = torch.tensor([[0.1, 0.5]]), Threat("linf", 0.25, box=([0.1, 0], [0.1, 1]))
    points = threat.region(inputs).project(inputs - 1)
    assert points[0, 0] == inputs[0, 0] and float(points[0, 1]) == pytest.approx(0.25)


def test_a_caller_cannot_spoil_the_remembered_limits():
    threat = Threat("l2", 1, scale=[2, 3])
    threat.units(torch.zeros(1)).zero_()
    assert threat.units(torch.zeros(1)).tolist() == [2, 3]
