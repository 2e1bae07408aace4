"""``mg.train`` borrows a device, and gives the model and its optimizer back."""

import json

import pytest
import torch
from torch import nn

import margrave as mg


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("begins_on_device", [False, True])
def test_the_model_and_the_optimizer_end_where_they_began(
    begins_on_device, fails, device, tmp_path
):
    home, away = (device, "cpu") if begins_on_device else (torch.device("cpu"), device)
    model = nn.Linear(3, 2).to(home)
    optimizer = torch.optim.Adam(model.parameters())
    inputs, labels = torch.rand(40, 3), torch.arange(40) % 2

    def own_step():
        before = model.weight.detach().cpu().clone()
        model(inputs.to(home)).sum().backward()
        optimizer.step()
        assert not torch.equal(model.weight.detach().cpu(), before)

    def term(step):
        assert model.weight.device == torch.device(away)
        if fails and step.progress.step == 1:
            raise KeyboardInterrupt
        return step.logits.square().mean()

    def train():
        settings = {"epochs": 2, "out": tmp_path, "device": away, "optimizer": optimizer}
        objective = mg.objectives.Objective([term])
        mg.train(model, (inputs, labels), mg.Threat("l2", 0.1), objective=objective, **settings)

    own_step()
    if fails:
        with pytest.raises(KeyboardInterrupt):
            train()
    else:
        train()
    assert model.weight.device == optimizer.state[model.weight]["exp_avg"].device == home
    assert optimizer.state[model.weight]["step"] == (2 if fails else 3)
    assert json.loads((tmp_path / "environment.json").read_text())["device"] == str(away)
    own_step()
