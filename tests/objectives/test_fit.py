"""The worked examples of Logit Annealing and EMMA, and the objective that sums terms."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.attacks import PGD
from margrave.objectives import (
    CertificateRegularisation,
    Fit,
    GloRo,
    LogitAnnealing,
    Objective,
    Step,
)

HEAD = torch.tensor([[1, 0], [0.8, 0.6], [0, -1]], dtype=torch.float64)


def step_for(logits, label, body=2.0):
    logits = torch.tensor([logits], dtype=torch.float64, requires_grad=True)
    step = Step(nn.Identity(), logits, torch.tensor([label]), mg.Threat("l2", 108 / 255))
    step.estimator = lambda: SimpleNamespace(
        pairs=lambda rows: body * torch.cdist(HEAD[rows], HEAD)
    )
    return step


@pytest.mark.parametrize(
    ("logits", "label", "loss", "without_annealing", "as_in_lipconvnet"),
    [
        ((2, 1, -1), 0, 0.404004, 1.215619, 0.327154),
        ((2, 1, -1), 1, 2.768856, 3.026982, 0.933474),
        ((5, 1, -1), 0, 8.513046e-8, 0.053760, 7.825763e-6),
    ],
)
def test_logit_annealing(logits, label, loss, without_annealing, as_in_lipconvnet):
    terms = (
        LogitAnnealing(),
        LogitAnnealing(annealing=0),
        LogitAnnealing(weight=0.25, offset=8**0.5),
    )
    values = [term(step_for(logits, label)).item() for term in terms]
    assert values == pytest.approx([loss, without_annealing, as_in_lipconvnet], rel=1e-5)


def test_nothing_in_logit_annealing_is_detached():
    step = step_for((2, 1, -1), 0)
    LogitAnnealing()(step).backward()
    assert step.inputs.grad[0].tolist() == pytest.approx([-0.799201, 0.747277, 0.051923], abs=1e-6)


def test_a_small_exponent_has_a_finite_gradient_when_the_answer_is_certain():
    step = step_for((4000, 0, 0), 0)
    LogitAnnealing(annealing=0.5)(step).backward()
    assert step.inputs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("label", "emma", "annealed"), [(0, 0.981127, 1.917517), (1, 1.52033, 2.913434)]
)
def test_emma(label, emma, annealed):
    step = step_for((2, 1.06, 0.9), label)
    assert Fit(margin="emma")(step).item() == pytest.approx(emma, abs=2e-6)
    assert LogitAnnealing(margin="emma")(step).item() == pytest.approx(annealed, abs=2e-6)


def test_emma_makes_the_loss_pay_for_the_bound():
    body = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    LogitAnnealing(margin="emma")(step_for((2, 1.06, 0.9), 0, body)).backward()
    assert body.grad.item() == pytest.approx(0.584445, abs=2e-6)


def test_fixed_margin_gloro_and_certificate_regularisation():
    step = step_for((2, 1.06, 0.9), 0)
    raised = [1.06 + 216 / 255 * 0.4**0.5, 0.9 + 216 / 255 * 2**0.5]
    total = sum(map(math.exp, (2, 1.06, 0.9)))
    assert Fit(margin="fixed")(step).item() == pytest.approx(
        math.log(sum(map(math.exp, [2, *raised]))) - 2
    )
    assert GloRo()(step).item() == pytest.approx(math.log(1 + math.exp(max(raised)) / total))
    assert CertificateRegularisation(weight=1)(step).item() == pytest.approx(-0.94)
    assert CertificateRegularisation()(step_for((2, 1.06, 0.9), 1)).item() == 0


def test_smoothing_matches_pytorch():
    step = step_for((2, 1, -1), 1)
    expected = F.cross_entropy(step.inputs, step.labels, label_smoothing=0.2 * 3 / 2)
    assert Fit(smoothing=0.2)(step).item() == pytest.approx(expected.item())


def test_an_objective_sums_and_logs_any_function_of_a_step():
    def size(step):
        return step.logits.square().mean()

    model, inputs, labels = nn.Linear(3, 2), torch.rand(4, 3), torch.tensor([0, 1, 0, 1])
    objective = Objective([Fit(), size])
    loss = objective(model, inputs, labels, mg.Threat("l2", 0.1))
    assert loss == F.cross_entropy(model(inputs), labels) + model(inputs).square().mean()
    assert objective.logs["loss_size"] == model(inputs).square().mean()


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (Objective([Fit()], PGD()), "No term uses"),
        (Objective([Fit(on="adversarial")]), "no adversary"),
    ],
)
def test_an_adversary_and_its_terms_must_match(objective, cause):
    with pytest.raises(mg.MargraveError, match=cause):
        objective(nn.Linear(3, 2), torch.rand(2, 3), torch.tensor([0, 1]), mg.Threat("l2", 0.1))
