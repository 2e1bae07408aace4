"""One contract for every registered term."""

import copy
import inspect

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.objectives import Fit, Objective
from margrave.objectives.step import TERMS


@pytest.mark.parametrize("name", TERMS.names())
def test_a_term_gives_finite_gradients_and_repeats_from_its_state(name):
    inputs, threat = torch.rand(16, 1, 4, 4), mg.Threat("l2", 0.5)
    model = (
        mg.models.vit((1, 4, 4), 3, width=8, depth=1, heads=2)
        if name == "spectral"
        else mg.models.mlp((1, 4, 4), 3, widths=[8])
    )
    labels = model(inputs).argmax(1)
    teacher = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    options = {"teacher": teacher} if "teacher" in inspect.signature(TERMS[name]).parameters else {}

    sigma = 0.1 if hasattr(TERMS[name], "wants_noise") else None

    def gradient(state=None):
        terms = {"term": TERMS.build(name, **options), "other": Fit(on="adversarial", weight=0)}
        objective = Objective(terms, mg.attacks.PGD(steps=1), sigma=sigma)
        objective.prepare(model, inputs, labels, threat)
        if state is None:
            objective(model, inputs, labels, threat)
            state = copy.deepcopy(objective.state_dict())
        else:
            objective.load_state_dict(state)
        loss = objective(model, inputs, labels, threat, generator=torch.Generator().manual_seed(0))
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return nn.utils.parameters_to_vector(parts), state

    first, state = gradient()
    assert first.isfinite().all()
    assert first.any()
    assert torch.equal(gradient(state)[0], first)
