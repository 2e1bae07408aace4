"""Memory follows the batch, and not the square of the classes."""

import json

import pytest
import torch
from random_networks import Function
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import margrave as mg
from margrave.certificates.prove import predict
from margrave.certificates.radii import Prover
from margrave.core.files import to_json
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.lipschitz.pairs import MOST_CLASSES_TABLED

CLASSES = MOST_CLASSES_TABLED + 453
THREAT = mg.Threat("l2", 0.01, box=None)


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.entries = max(self.entries, result.numel())
        return result


def test_a_linear_model_keeps_its_exact_radii_without_a_table():
    model, inputs = nn.Linear(6, CLASSES), torch.randn(30, 6)
    prover = Prover(model, (6,), THREAT)
    with LargestTensor() as largest, torch.no_grad():
        radii = prover.radii(prover.margins(inputs), prover.constants).amin(1)
    assert 0 < largest.entries <= 30 * CLASSES

    weight, logits = model.weight.double(), model.double()(inputs.double())
    top, classes = logits.max(1, keepdim=True)
    slopes = (weight[classes] - weight).norm(dim=2)
    exact = ((top - logits) / slopes).nan_to_num(torch.inf).amin(1)
    assert ((radii <= exact) & (radii > 0.999 * exact)).all()


@pytest.mark.parametrize("last", [nn.Identity(), nn.BatchNorm1d(CLASSES), nn.Tanh()])
def test_rows_and_shares_bound_every_slope(last):
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, CLASSES), last).double().eval()
    pairs, chosen = Prover(model, (3,), mg.Threat("linf", 0.1)).constants, torch.arange(4)
    for point in torch.randn(3, 1, 3, dtype=torch.float64):
        jacobian = ((model(point + 1e-6 * torch.eye(3)) - model(point)) / 1e-6).T
        slopes = (jacobian[chosen, None] - jacobian).abs().sum(2)
        assert (slopes <= pairs[chosen]).all() and pairs[chosen].isfinite().all()
        assert (slopes <= pairs.shares()[chosen, None] + pairs.shares()).all()


def test_the_record_keeps_every_open_class():
    result = predict(nn.Linear(6, CLASSES), torch.randn(9, 6), THREAT.at(0.5), effort="quick")
    record = json.loads(to_json(result.record()))
    assert 0 < result.open_classes.sum() < result.open_classes.numel() / 2
    assert int(record["open_classes"][0], 16) == sum(
        2**j for j in result.open_classes[0].nonzero()[:, 0].tolist()
    )
    assert torch.equal(mg.Certificate.from_record(record).open_classes, result.open_classes)


def test_a_batch_that_does_not_fit_is_halved(monkeypatch, capsys):
    model, inputs = nn.Sequential(nn.Linear(4, 3), Function(torch.tanh)), torch.rand(50, 4)
    expected, margins = predict(model, inputs, THREAT, effort="quick"), Prover.margins

    def within_memory(prover, batch):
        torch.empty(2**60 if len(batch) > 15 else 0)
        return margins(prover, batch)

    monkeypatch.setattr(Prover, "margins", within_memory)
    result = predict(model, inputs, THREAT, effort="quick")
    assert result.method == expected.method and result.certified.any()
    assert (
        torch.allclose(result.radii, expected.radii) and "batches of 12" in capsys.readouterr().err
    )


def local_case(classes):
    model = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, classes))
    return model, 3 * torch.randn(24, 4), mg.Threat("linf", 0.05, box=None)


def test_local_bounds_halve_a_batch_that_does_not_fit(monkeypatch, capsys):
    case, relax = local_case(20), IntermediateBounds.relax
    expected = predict(*case)

    def within_memory(bounds, domain, *rest):
        torch.empty(2**60 if len(domain.anchor) > 1 else 0)
        return relax(bounds, domain, *rest)

    monkeypatch.setattr(IntermediateBounds, "relax", within_memory)
    result = predict(*case)
    assert result.method == expected.method and "quadratic" in result.method
    assert torch.equal(result.open_classes, expected.open_classes)
    assert capsys.readouterr().err.count("batches of 1.") == 1


def test_local_bounds_close_only_classes_that_cannot_win():
    model, inputs, threat = local_case(CLASSES)
    result, first = predict(model, inputs, threat), predict(model, inputs, threat, effort="quick")
    assert (first.open_classes & ~result.open_classes).any()
    corners = torch.cartesian_prod(*[torch.tensor([-0.05, 0.05])] * 4)
    logits = model((inputs[:, None] + corners).flatten(0, 1)).unflatten(0, (24, 16))
    winning = (logits > logits[torch.arange(24), :, result.labels][..., None]).any(1)
    assert winning.any() and not (winning & ~result.open_classes).any()
