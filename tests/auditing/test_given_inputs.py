"""An audit measures from the inputs as given, and works whatever mode its caller is in."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import margrave as mg


def threshold(dtype, at):
    """Class 1 below ``at``, and class 0 from there on."""
    model = nn.Linear(1, 2)
    model.weight.data, model.bias.data = torch.tensor([[1.0], [0.0]]), torch.tensor([0.0, at])
    return model.to(dtype)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("given", "weights", "unit"),
    [(torch.float32, torch.bfloat16, 2**-8), (torch.float64, torch.float32, 2**-24)],
)
def test_only_inputs_within_the_radius_of_the_boundary_break(
    uncertified, brief, norm, given, weights, unit
):
    gaps = unit * torch.linspace(0.6, 4.4, 39, dtype=given)
    inputs, threat = (0.75 - gaps)[:, None], mg.Threat(norm, 2.25 * unit)
    audit = mg.audit(threshold(weights, 0.75), (inputs, torch.ones(39)), threat, effort="quick")
    assert audit.adversarial.dtype == weights
    assert (audit.adversarial.double() - inputs.double()).abs().max() <= threat.radius
    assert not audit.broken[gaps > threat.radius].any() and audit.broken[gaps < 2.15 * unit].all()


def test_a_type_too_coarse_for_the_threat_gives_way_to_that_of_the_inputs(uncertified, brief):
    # bfloat16 holds 996 and 1000, so the model's answer changes at 998.
    inputs, threat = torch.tensor([[997.2], [997.6], [998.4]]), mg.Threat("linf", 0.5, box=None)
    model = threshold(torch.bfloat16, 1000)
    audit = mg.audit(model, (inputs, torch.ones(3)), threat, effort="quick")
    assert audit.correct.tolist() == [True, True, False]
    assert audit.broken.tolist() == [False, True, True]
    assert (audit.adversarial - inputs).abs().max() <= 0.5
    assert model(audit.adversarial.bfloat16()).argmax(1).tolist() == [1, 0, 0]


def test_no_break_passes_an_end_of_the_box_that_floats_round_outwards(uncertified, brief):
    inputs, labels = torch.tensor([[0.25], [0.3]], dtype=torch.float64), torch.tensor([1, 0])
    threat = mg.Threat("linf", 0.1, box=(0, 0.3))
    audit = mg.audit(
        threshold(torch.float32, 0.3), (inputs[:1], labels[:1]), threat, effort="quick"
    )
    assert not audit.broken.any()
    audit = mg.audit(
        threshold(torch.float32, 0.28), (inputs, labels * 0 + 1), threat, effort="quick"
    )
    assert audit.broken.all() and audit.adversarial.double().max() <= 0.3


def test_modes_and_in_place_writes_change_no_verdict(network, examples, brief):
    model = nn.Sequential(*network[:2], nn.Tanh(), nn.Dropout(), nn.ReLU(), network[3]).eval()
    examples = (examples[0], model(examples[0]).argmax(1))

    def audit(model, examples):
        found = mg.audit(model, examples, mg.Threat("l2", 0.1), effort="quick")
        return found.verdicts, found.warnings, found.backward_passes > 0, found.adversarial.tolist()

    usual = audit(model, examples)
    assert {"certified", "broken"} <= set(usual[0]) and usual[2]
    with torch.inference_mode():
        assert audit(deepcopy(model), [each.clone() for each in examples]) == usual
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert audit(deepcopy(model).requires_grad_(False), examples) == usual
    model[4].inplace = True
    assert audit(model, examples) == usual


def test_a_saturated_probability_breaks_where_its_boundary_is_in_reach(uncertified, brief):
    model, inputs = nn.Linear(1, 1), torch.tensor([[0.35], [0.65], [0.25], [0.75]])
    model.weight.data.fill_(1000), model.bias.data.fill_(-500)
    examples, threat = (inputs, torch.tensor([0, 1, 0, 1])), mg.Threat("l2", 0.2)
    audit = mg.audit(nn.Sequential(model, nn.Sigmoid()), examples, threat, effort="quick")
    assert audit.correct.all() and audit.broken.tolist() == [True, True, False, False]
    assert audit.attacks[0].broke == 2
