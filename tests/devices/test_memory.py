"""When a device runs out of memory, judging goes on in smaller batches and training says why."""

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.core.devices import in_smaller_batches


def wide_model():
    """One example takes 8 kB in its widest layer."""
    return nn.Sequential(nn.Linear(2, 2048), nn.ReLU(), nn.Linear(2048, 2)).eval()


def examples_for(model, count):
    inputs = torch.rand(count, 2)
    with torch.no_grad():
        model[-1].bias -= model(inputs).mean(0)
        return inputs, model(inputs).argmax(1)


def test_each_example_is_worked_on_once(device, little_memory):
    little_memory(4 * 1000 * 20)

    def work(part):
        return torch.arange(part.start, part.stop, device=device).expand(1000, -1).float()[0].cpu()

    parts = list(in_smaller_batches(work, 100, 64))
    assert [len(part) for part in parts] == [16] * 6 + [4]
    assert torch.cat(parts).tolist() == list(range(100))
    little_memory(100)
    with pytest.raises(mg.MargraveError, match="even with one example"):
        list(in_smaller_batches(work, 100, 64))


@pytest.mark.parametrize("judge", [mg.certify, mg.audit])
def test_judging_halves_its_batch_and_finds_the_same(device, little_memory, judge, capsys):
    model, threat = wide_model(), mg.Threat("l2", 0.05)
    examples = examples_for(model, 200)
    expected = judge(model, examples, threat)
    little_memory(8192 * 20)
    found = judge(model.to(device), examples, threat)
    assert "Out of memory" in capsys.readouterr().err
    assert found.certified.tolist() == expected.certified.tolist()
    assert found.certified_accuracy > 0.5


def test_training_names_the_setting_that_helps(little_memory):
    model, threat = wide_model(), mg.Threat("l2", 0.05)
    examples = examples_for(model, 200)
    little_memory(8192 * 50)
    with pytest.raises(mg.MargraveError, match=r"Out of memory.*train\.accumulate=2"):
        mg.train(model, examples, threat, epochs=1, batch_size=90)
    assert (
        len(mg.train(model, examples, threat, epochs=1, batch_size=90, accumulate=2).history) == 1
    )
