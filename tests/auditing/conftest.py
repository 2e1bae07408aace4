import pytest
import torch
from torch import nn
from torch.nn import functional as F

import margrave as mg


@pytest.fixture(scope="session")
def digits():
    return mg.load_data("digits")


@pytest.fixture(scope="session")
def fit(digits):
    """Return a function that trains a model on the digits for a moment."""
    inputs, labels = digits.train

    def train(model, steps=200, squeeze=0.0):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(steps):
            rows = torch.randint(len(inputs), (128,))
            logits = model(inputs[rows])
            optimizer.zero_grad()
            (F.cross_entropy(logits, labels[rows]) + squeeze * logits.norm(dim=1).mean()).backward()
            optimizer.step()
        model.zero_grad()
        return model.eval()

    return train


@pytest.fixture(scope="session")
def network(fit):
    torch.manual_seed(0)
    return fit(nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)))


@pytest.fixture(scope="session")
def examples(digits):
    return digits.test.batch(slice(40))


@pytest.fixture
def uncertified(monkeypatch):
    """Leave every example to the attacks, which also spares a test the capture."""

    def refuse(*arguments, **options):
        raise mg.UnboundedError("This test certifies nothing.")

    monkeypatch.setattr("margrave.auditing.cascade.prove", refuse)


@pytest.fixture
def brief(monkeypatch):
    """Run every stage, but with few steps, for tests that are not about strength."""
    from margrave.auditing.plan import ESCALATIONS, FOR_RANDOM_MODELS, PLANS

    for plan in (*PLANS.values(), *ESCALATIONS.values(), FOR_RANDOM_MODELS):
        for move in plan:
            key = "steps" if hasattr(move.attack, "steps") else "queries"
            monkeypatch.setattr(move.attack, key, 5)
