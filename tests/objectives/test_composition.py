"""The terms, trained through the public interface, on models that they were not written for."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.attacks import PGD, Guided
from margrave.core.errors import MargraveWarning
from margrave.objectives import (
    CRM,
    GAT,
    IAD,
    LLR,
    MART,
    TRADES,
    Fit,
    LogitPairing,
    LogitSqueezing,
    Objective,
)

L2, LINF = mg.Threat("l2", 0.3), mg.Threat("linf", 0.1)


@pytest.fixture(scope="module")
def digits():
    return mg.load_data("digits")


class UsersOwn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8)
        self.hidden, self.block, self.head = (
            nn.Linear(128, 32),
            nn.Linear(32, 32),
            nn.Linear(32, 10),
        )

    def forward(self, x):
        x = self.hidden(F.relu(self.norm(self.conv(x))).view(x.size(0), -1))
        x = x + F.relu(self.block(x))
        return self.head(F.dropout(x, 0.05, self.training))


def train(model, data, threat, terms, adversary=None, epochs=2):
    objective, optimizer = Objective(terms, adversary), torch.optim.Adam(model.parameters(), 1e-2)
    options = {"epochs": epochs, "batch_size": 64, "attacked_examples": 50}
    return mg.train(
        model, data, threat, objective=objective, optimizer=optimizer, **options
    ).history


def certified(model, data):
    return mg.certify(model, data.validation, L2, effort="quick").certified_accuracy


def test_one_call_fine_tunes_a_users_model_until_it_certifies(digits):
    model = UsersOwn()
    train(model, digits, L2, [Fit()], epochs=4)
    before = certified(model, digits)
    last = train(model, digits, L2, [Fit(), CRM()], epochs=8)[-1]
    assert certified(model, digits) > max(before + 0.3, 0.5)
    assert 0 < last["estimated_liplt"] < last["estimated_naive"]


def test_friendly_training_together_with_crm(digits):
    model = mg.models.mlp(digits.input_shape, 10, widths=[64], mirrored=True)
    attack = PGD(steps=3, stop_after=[(0.0, 0), (0.5, 1)])
    history = train(model, digits, L2, [Fit(on="adversarial"), CRM()], attack, epochs=4)
    assert [row["tau"] for row in history] == pytest.approx([0, 0, 1, 1])
    assert 0 < history[-1]["attack_steps"] < 3
    assert certified(model, digits) > 0.5


def test_adversarial_training_of_a_bronet(digits):
    model = mg.models.bronet(digits.input_shape, 10, width=16, depth=1)
    history = train(model, digits, LINF, [Fit(on="adversarial", temperature=0.2)], PGD(steps=2))
    assert history[-1]["validation_attacked_accuracy"] > 0.4


@pytest.mark.parametrize(
    ("terms", "adversary"),
    [
        ([Fit(), TRADES()], PGD(steps=2, loss="kl", stop_after=1)),
        ([Fit(on="adversarial"), MART()], PGD(steps=2, stop_after=1)),
        ([Fit(), GAT(weight=2)], Guided(weight=2)),
        ([Fit(on="adversarial", smoothing=0.2), LogitPairing(), LogitSqueezing()], PGD(steps=2)),
    ],
    ids=["trades", "mart", "gat", "logit penalties"],
)
def test_adversarial_objectives_learn(digits, terms, adversary):
    history = train(UsersOwn(), digits, LINF, terms, adversary)
    assert history[-1]["validation_attacked_accuracy"] > 0.4


def test_llr_straightens_the_loss(digits):
    straightened, plain = (
        train(UsersOwn(), digits, LINF, [Fit(), LLR(weight=weight, slope_weight=0, steps=2)])[-1]
        for weight in (4, 0)
    )
    assert straightened["linearity_gap"] < plain["linearity_gap"] / 2


def test_a_student_learns_from_its_teacher_alone(digits):
    teacher = UsersOwn()
    train(teacher, digits, LINF, [Fit(on="adversarial")], PGD(steps=2))
    history = train(UsersOwn(), digits, LINF, [IAD(teacher=teacher)], PGD(steps=2))
    assert history[-1]["validation_attacked_accuracy"] > 0.4
    assert history[-1]["teacher_trust"] < 1


@pytest.mark.parametrize("term", [Fit(smoothing=0.2), LogitSqueezing(), LogitPairing()], ids=repr)
def test_logit_penalties_warn_without_an_adversary(term):
    with pytest.warns(MargraveWarning, match="no defence"):
        Objective([term])


def test_a_model_that_works_in_place_is_attacked_around_the_true_inputs(digits):
    inputs, labels = digits.train.batch(slice(16))
    original, dense = inputs.clone(), nn.Linear(64, 10)

    def loss(in_place):
        model = nn.Sequential(nn.Threshold(0.5, 0.0, inplace=in_place), nn.Flatten(), dense)
        objective = Objective([Fit(), TRADES()], PGD(steps=3, loss="kl"))
        generator = torch.Generator().manual_seed(0)
        return objective(model, inputs, labels, LINF, generator=generator).item()

    assert loss(in_place=False) == loss(in_place=True)
    assert torch.equal(inputs, original)
