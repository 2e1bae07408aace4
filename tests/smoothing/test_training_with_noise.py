"""Noise, the consistency loss and SmoothAdv in an objective."""

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.attacks import PGD, SmoothAdv
from margrave.core.errors import InputError
from margrave.objectives import CRM, TRADES, Consistency, Fit, Objective


def last_step(terms, adversary, threat, inputs):
    steps, model = [], nn.Linear(inputs.shape[1], 3)
    objective = Objective([*terms, lambda step: steps.append(step) or 0], adversary, sigma=0.2)
    objective(model, inputs, torch.arange(len(inputs)) % 3, threat).backward()
    assert model.weight.grad.isfinite().all() and model.weight.grad.any()
    return steps[-1]


def test_terms_see_noise_in_the_units_of_the_threat():
    threat = mg.Threat("l2", 0.1, box=None, scale=[1.0, 30.0])
    step = last_step([Fit()], None, threat, torch.zeros(4000, 2))
    assert step.inputs.std(0).tolist() == pytest.approx([0.2, 6], rel=0.05)


def test_consistency_follows_its_formula():
    term = Consistency(weight=7, copies=3)
    step = last_step([Fit(), term], None, mg.Threat("l2", 0.1), torch.rand(5, 4))
    shares, expected = step.logits.detach().softmax(1), 0
    for example in range(5):
        own = shares[example::5]
        mean = own.mean(0)
        expected += 7 * sum((mean * (mean / each).log()).sum() for each in own) / 3
        expected -= 0.5 * (mean * mean.log()).sum()
    assert step.labels.tolist() == [0, 1, 2, 0, 1] * 3
    assert float(step.logs["loss_consistency"]) == pytest.approx(float(expected) / 5, rel=1e-4)


def test_smooth_adv_makes_one_change_and_trains_on_the_same_noise():
    inputs, fit = torch.rand(6, 4) / 2 + 0.25, Fit(on="adversarial")
    step = last_step([fit], SmoothAdv(copies=3), mg.Threat("l2", 0.1), inputs)
    changes = (step.adversarial_inputs - step.inputs).view(3, 6, 4)
    assert torch.allclose(changes, changes[:1], atol=1e-6)
    assert changes[0].norm(dim=1).tolist() == pytest.approx([0.1] * 6, rel=0.02)
    assert fit(step) > Fit()(step)


def test_noise_composes_with_other_terms_and_adversaries():
    terms = [Fit(), TRADES(), CRM(), Consistency(on="adversarial")]
    step = last_step(terms, PGD(steps=2, stop_after=1), mg.Threat("l2", 0.1), torch.rand(6, 4))
    assert (step.adversarial_inputs - step.inputs).norm(dim=1).max() <= 0.1


@pytest.mark.parametrize(
    "terms, adversary, sigma",
    [([Consistency()], None, None), ([Fit()], SmoothAdv(), None), ([Fit()], SmoothAdv(sigma=1), 2)],
)
def test_a_part_that_needs_the_objectives_noise_says_so(terms, adversary, sigma):
    with pytest.raises(InputError, match="--smooth SIGMA"):
        Objective(terms, adversary, sigma=sigma)
