"""A model on the device gets the certificate that it gets on the CPU."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.certificates import schedule
from margrave.core.columns import Column
from margrave.proofs.branching.branching import Branching
from margrave.proofs.crown import ascent
from margrave.proofs.sdp import semidefinite

NETWORKS = {
    "dense": lambda: [nn.Flatten(), nn.Linear(36, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()],
    "curves": lambda: [nn.Flatten(), nn.Linear(36, 16), nn.GELU(), nn.Linear(16, 16), nn.PReLU(16)],
    "convolutional": lambda: [
        *(nn.Conv2d(1, 4, 3, padding=1, padding_mode="circular"), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Conv2d(4, 4, 2), nn.LeakyReLU(), nn.Flatten()),
    ],
    "orthogonal": lambda: [
        *(mg.layers.conv2d("cayley", 1, 4), mg.layers.MaxMin(), mg.layers.conv2d("bro", 4, 4)),
        *(mg.layers.MaxMin(), nn.Flatten(), nn.Linear(144, 16)),
    ],
}


def problem(name, norm):
    """Return a model, examples, and a threat at which the global bound proves a tenth of them."""
    model, inputs = nn.Sequential(*NETWORKS[name](), nn.Linear(16, 3)), torch.rand(30, 1, 6, 6)
    with torch.no_grad():
        model[-1].bias -= model.eval()(inputs).mean(0)
    examples = inputs, model(inputs).argmax(1)
    radii = mg.certify(model, examples, mg.Threat(norm, 0.1), effort="quick").radii
    return model, examples, mg.Threat(norm, radii.quantile(0.9).item())


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_verdicts_are_those_of_the_cpu(device, name, norm):
    model, examples, threat = problem(name, norm)
    expected = mg.certify(model, examples, threat)
    moved = copy.deepcopy(model).to(device)
    found = mg.certify(moved, examples, threat)
    assert expected.certified_accuracy > expected.global_certified_accuracy > 0
    assert found.certified.tolist() == expected.certified.tolist()
    assert found.global_radii.tolist() == pytest.approx(expected.global_radii.tolist(), rel=1e-4)
    assert all(each.device == device for each in moved.parameters())


@pytest.mark.parametrize("method", ["linear", "quadratic", "semidefinite"])
def test_a_search_runs_on_the_device_and_proves_what_the_cpu_does(device, method, monkeypatch):
    model, examples, threat = problem("dense", "l2")
    threat, searched = threat.at(2.5 * threat.radius), []
    verifier = next(s.verifier for s in schedule.STAGES["default"] if s.verifier.name == method)
    monkeypatch.setitem(schedule.STAGES, "default", (schedule.Stage(type(verifier)(6e10, 28)),))
    expected = mg.certify(model, examples, threat)
    module = semidefinite if method == "semidefinite" else ascent
    search = module._search

    def watched(*arguments):
        found = search(*arguments)
        searched.append(getattr(found, "multipliers", found).device)
        return found

    monkeypatch.setattr(module, "_search", watched)
    found = mg.certify(model.to(device), examples, threat)
    assert set(searched) == {device}
    assert found.certified.tolist() == expected.certified.tolist()
    assert method in found.method


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_branching_proves_on_the_device_what_it_does_on_the_cpu(device, norm, monkeypatch):
    model, (inputs, labels), threat = problem("dense", norm)
    stage = schedule.Stage(Branching(1e9, 8))
    monkeypatch.setitem(schedule.STAGES, "default", (stage,))
    case = (inputs[:12], labels[:12]), threat.at(2.5 * threat.radius)
    expected = mg.certify(model, *case)
    assert "branching" in expected.method
    assert mg.certify(model.to(device), *case).method == expected.method


def test_a_table_with_changes_of_category_is_audited_as_on_the_cpu(device):
    columns = Column("a", (0,)), Column("n", (1,), low=0, whole=True)
    columns += (Column("kind", (2, 3), "category", ("x", "y")),)
    threat = mg.Threat("l2", 1, box=None, scale=[0.1, 1, 1, 1], rules=columns)
    threat = replace(threat, rules=replace(threat.rules, categories=1))
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, 1, 1, -1]])
    examples = torch.tensor([[1.5, 0, 1, 0], [0.5, 1, 1, 0]]), [1, 1]
    for each in (model, copy.deepcopy(model).to(device)):
        assert mg.audit(each, examples, threat, effort="quick").verdicts == ["certified", "broken"]
