"""Muon against PyTorch's own Muon and Adam, and against the singular value decomposition."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import margrave as mg
from margrave.objectives import Fit, Objective
from margrave.optim import Muon, muon
from margrave.recipes.describing import PYTHON_ONLY, describe


def network():
    return nn.Sequential(nn.Linear(40, 24), nn.Tanh(), nn.Linear(24, 3))


def descend(model, optimizers, steps):
    generator = torch.Generator().manual_seed(0)
    inputs, targets = (torch.randn(200, width, generator=generator) for width in (40, 3))
    for _ in range(steps):
        model.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        for optimizer in optimizers:
            optimizer.step()


def test_it_is_pytorchs_muon_on_wide_matrices_and_adam_on_the_rest(monkeypatch):
    monkeypatch.setattr(muon, "has_bfloat16", lambda device: True)  # PyTorch's always uses it.
    ours = network()
    theirs, start = deepcopy(ours), deepcopy(ours)
    wide, *rest = theirs.parameters()
    options = {"lr": 0.01, "weight_decay": 0.5}
    descend(ours, [Muon(ours, momentum=0.9, **options)], 3)
    their_muon = torch.optim.Muon([wide], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options)
    descend(theirs, [their_muon, torch.optim.AdamW(rest, **options)], 3)
    for mine, other, first in zip(*(m.parameters() for m in (ours, theirs, start)), strict=True):
        assert (mine - other).norm() < 0.1 * (other - first).norm()


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_direction_keeps_the_singular_vectors_and_levels_the_values(
    shape, size, bfloat16, monkeypatch
):
    monkeypatch.setattr(muon, "has_bfloat16", lambda device: bfloat16)
    u, _, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    core = u.T @ muon.polar_factor(size * u * torch.logspace(0, -1.5, 20) @ vh) @ vh.T
    assert (core.diagonal() - 1).abs().max() < 1 / 3
    assert (core - core.diagonal().diag()).abs().max() < 0.1


def test_a_kernel_steps_as_the_matrix_of_its_output_channels():
    convolution, dense = nn.Conv2d(4, 16, 3, bias=False), nn.Linear(36, 16, bias=False)
    dense.weight.data = convolution.weight.detach().flatten(1).clone()
    gradient = torch.randn(16, 36)
    for layer in (convolution.to(memory_format=torch.channels_last), dense):
        layer.weight.grad = gradient.view(layer.weight.shape)
        Muon(layer).step()
        assert torch.equal(layer.weight.grad.flatten(1), gradient)
    assert torch.equal(convolution.weight.flatten(1), dense.weight)


def test_a_zero_gradient_and_a_frozen_weight_move_nothing():
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))
    model[0].requires_grad_(False)
    before = deepcopy(model.state_dict())
    Muon(model).step(lambda: (0 * model(torch.ones(1, 20))).sum().backward())
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_matrix_can_keep_its_norm_and_one_of_zeros_still_learns():
    model, empty = network(), network()
    before = model[0].weight.detach().clone()
    nn.init.zeros_(empty[0].weight)
    for each in (model, empty):
        descend(each, [Muon(each, lr=0.05, keep_norm=True)], 5)
    assert_close(model[0].weight.norm(), before.norm())
    assert (model[0].weight - before).norm() > 0.1 * before.norm()
    assert empty[0].weight.isfinite().all() and empty[0].weight.any()


def test_a_loaded_state_goes_on_to_the_same_bits():
    whole = network()
    parts = deepcopy(whole)
    descend(whole, [Muon(whole)], 4)
    first, second = Muon(parts), Muon(parts, momentum=0.5)
    descend(parts, [first], 2)
    second.load_state_dict(first.state_dict())
    descend(parts, [second], 2)
    assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_run_from_python_is_described_as_a_recipe_that_can_be_trained_from():
    data = mg.load_data("digits")
    model, threat = mg.models.mlp(data.input_shape, 10), mg.Threat("l2", 0.1)
    options = {"lr": 0.02, "momentum": 0.9, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0.1}
    tables = describe(model, data, threat, Objective([Fit()]), Muon(model, **options))
    assert PYTHON_ONLY not in tables
    assert tables["optimizer"] == {"name": "muon", "keep_norm": False, **options}


def test_parameters_in_place_of_the_model_are_refused():
    with pytest.raises(mg.MargraveError, match="model"):
        Muon(nn.Linear(2, 2).parameters())
