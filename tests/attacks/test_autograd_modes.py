"""Attacks find the true gradient in any mode, or say that they have none."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from margrave.attacks import APGD, PGD
from margrave.attacks.losses import margin
from margrave.attacks.oracle import Oracle
from margrave.core.errors import InputError, MargraveWarning
from margrave.threats.threat import Threat

THREAT = Threat("linf", 0.2)


class Around(nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model, run

    def forward(self, x):
        return self.run(self.model, x)


def problem(*middle):
    model = nn.Sequential(nn.Linear(6, 16), *(middle or [nn.Tanh()]), nn.Linear(16, 3))
    model[-1].bias.data -= model.eval()(torch.rand(500, 6)).mean(0).detach()
    inputs = torch.rand(24, 6)
    return model, inputs, model(inputs).argmax(1)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_caller_s_mode_changes_no_point(attack, mode):
    model, inputs, labels = problem()
    usual = attack(model, inputs, labels, THREAT)
    with mode():
        assert torch.equal(attack(model, inputs.clone(), labels.clone(), THREAT), usual)
    assert (model(usual).argmax(1) != labels).float().mean() > 0.4


def test_frozen_weights_and_tensors_from_inference_mode_change_no_point(attack):
    model, inputs, labels = problem(nn.BatchNorm1d(16), nn.Tanh())
    usual = attack(model, inputs, labels, THREAT)
    with torch.inference_mode():
        made_there, *given = deepcopy(model), inputs.clone(), labels.clone()
    weight = made_there[0].weight
    assert torch.equal(attack(made_there, *given, THREAT), usual)
    assert made_there[0].weight is weight and weight.is_inference()
    assert torch.equal(attack(model.requires_grad_(False), inputs, labels, THREAT), usual)


def test_an_in_place_relu_on_a_saved_output_changes_no_point(attack):
    model, inputs, labels = problem(nn.Tanh(), nn.Dropout(), nn.ReLU())
    usual = attack(model, inputs, labels, THREAT)
    model[3].inplace = True
    assert torch.equal(attack(model, inputs, labels, THREAT), usual)


def test_writing_into_a_part_of_a_split_keeps_the_true_gradient():
    def gated(rectify):
        def run(f, x):
            left, right = f[0](x).chunk(2, 1)
            return f[2](torch.cat([rectify(right), left.tanh()], 1))

        return run

    model, inputs, labels = problem()
    usual, in_place = (
        Oracle(Around(model, gated(each))).probe(inputs, labels, torch.arange(24), margin).gradient
        for each in (torch.relu, torch.relu_)
    )
    assert usual.abs().sum() > 0 and torch.equal(in_place, usual)


@pytest.mark.parametrize("gradient_attack", [PGD(), APGD(steps=2)])
@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda f, x: f(x.detach()), "no path"),
        (lambda f, x: f(x).detach(), "no path"),
        (lambda f, x: f(x + (0 * x).sqrt()), "NaN"),
    ],
)
def test_a_missing_gradient_is_announced(gradient_attack, run, cause):
    model, inputs, labels = problem()
    with pytest.warns(MargraveWarning, match=cause):
        gradient_attack(Around(model, run), inputs, labels, THREAT, generator=torch.Generator())


def test_what_cannot_be_attacked_is_refused_with_its_cause():
    model, inputs, labels = problem()
    through_numpy = Around(model, lambda f, x: f(torch.from_numpy(x.numpy())))
    for arguments, cause in [
        ((through_numpy, inputs), "cannot be differentiated"),
        ((model, inputs - 1), "box="),
        ((model, inputs.long()), "float type"),
    ]:
        with pytest.raises(InputError, match=cause):
            PGD()(*arguments, labels, THREAT, generator=torch.Generator())


@pytest.mark.parametrize(
    "wrap", [lambda z: {"logits": z}, lambda z: (z, z.exp())], ids=["dict", "tuple"]
)
def test_logits_in_a_container_change_no_point(attack, wrap):
    model, inputs, labels = problem()
    wrapped = Around(model, lambda f, x: wrap(f(x)))
    assert torch.equal(*(attack(each, inputs, labels, THREAT) for each in (wrapped, model)))


def test_a_saturated_probability_is_attacked_like_its_logit(attack):
    model, inputs = nn.Linear(2, 1), torch.tensor([[0.4, 0.4], [0.6, 0.6], [0.05, 0.05]])
    model.weight.data.fill_(150), model.bias.data.fill_(-150)
    squashed, labels = nn.Sequential(model, nn.Sigmoid()), torch.tensor([0, 1, 0])
    points = attack(squashed, inputs, labels, THREAT)
    torch.testing.assert_close(points, attack(model, inputs, labels, THREAT))
    assert squashed(inputs)[1] == 1


def test_the_margin_of_a_saturated_probability_leads_to_its_boundary():
    model, inputs = nn.Linear(1, 1), torch.tensor([[0.35], [0.65], [0.25], [0.75]])
    model.weight.data.fill_(1000), model.bias.data.fill_(-500)
    squashed, labels = nn.Sequential(model, nn.Sigmoid()), torch.tensor([0, 1, 0, 1])
    found = PGD(loss="margin", start="none")(
        squashed, inputs, labels, THREAT, generator=torch.Generator()
    )
    assert (squashed(found.points)[:, 0] > 0.5).tolist() == [True, False, False, True]


def test_an_attack_notices_that_a_model_now_returns_probabilities():
    class Switched(nn.Module):
        squashes = False

        def forward(self, x):
            return (x - 0.5).sigmoid() if self.squashes else x - 0.5

    model, inputs = Switched(), torch.tensor([[0.4]])
    for model.squashes in (False, True):
        attack = PGD(start="none", stop_after=0)
        found = attack(model, inputs, torch.tensor([0]), THREAT, generator=torch.Generator())
        assert found.points > 0.5
