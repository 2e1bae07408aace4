"""Networks as PyTorch writes them to ONNX."""

import pytest
import torch
from onnx_files import from_torch
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.models.foreign.loading import load_foreign

pytestmark = pytest.mark.filterwarnings("error::margrave.core.errors.MargraveWarning")


class Around(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return (self.function(self.layer, x) if self.layer else self.function(x)).flatten(1)


def masked(x):
    mask = torch.zeros(x.shape[1:])
    mask[1:3, 2:] = 1
    return x * 2 + mask


def overwritten(x):
    y = masked(x)
    y[:, :2] = x[:, 2:]
    return y


def halved(x):
    return F.interpolate(x[:, None], size=(x.shape[1] // 2, x.shape[2]), mode="bilinear")


def recurrent(kind, **options):
    return Around(lambda layer, x: layer(x)[0], kind(5, 3, 2, batch_first=True, **options))


AUDITED = {
    "LSTM": lambda: recurrent(nn.LSTM, bidirectional=True),
    "GRU": lambda: recurrent(nn.GRU),
    "RNN": lambda: recurrent(nn.RNN, nonlinearity="relu"),
    "last state": lambda: Around(lambda rnn, x: rnn(x)[1][0][-1], nn.LSTM(5, 3, batch_first=True)),
    "TopK": lambda: Around(lambda x: x.topk(2)[0]),
    "GatherElements": lambda: Around(lambda x: x.gather(2, x.argmax(2, keepdim=True))),
    "ReduceProd": lambda: Around(lambda x: x.prod(1)),
    "ScatterND": lambda: Around(overwritten),
    "Resize": lambda: Around(halved),
}


@pytest.mark.parametrize("any_batch", [True, False])
@pytest.mark.parametrize("name", AUDITED)
def test_values_and_gradients_are_the_modules(tmp_path, name, any_batch):
    model, inputs = AUDITED[name](), torch.randn(3, 4, 5, requires_grad=True)
    path = from_torch(model, inputs[:1], tmp_path / "m.onnx", 17, any_batch=any_batch)
    ours, theirs = load_foreign(path).model(inputs), model(inputs)
    assert torch.allclose(ours, theirs, atol=1e-5)
    gradients = [torch.autograd.grad(each.square().sum(), inputs)[0] for each in (ours, theirs)]
    assert gradients[0].any() and torch.allclose(*gradients, atol=1e-4)


def dense(activation):
    return nn.Sequential(nn.Linear(5, 8), activation, nn.Linear(8, 3)), (5,)


def volumetric():
    layers = [nn.Conv3d(1, 2, 2), nn.MaxPool3d(2, 1), nn.ConvTranspose3d(2, 1, 2), nn.AvgPool3d(2)]
    layers += [nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(1, 2)]
    return nn.Sequential(*layers), (1, 4, 4, 5)


CERTIFIED = {
    "GELU": (17, lambda: dense(nn.GELU())),
    "GELU by tanh": (17, lambda: dense(nn.GELU("tanh"))),
    "Mish": (17, lambda: dense(nn.Mish())),
    "Hardswish": (13, lambda: dense(nn.Hardswish())),
    "SiLU": (13, lambda: dense(nn.SiLU())),
    "three dimensions": (17, volumetric),
    "ScatterND": (17, lambda: (Around(masked), (4, 5))),
    "Resize": (17, lambda: (Around(halved), (4, 5))),
}


@pytest.mark.parametrize("name", CERTIFIED)
def test_the_bound_is_the_modules(tmp_path, name):
    opset, build = CERTIFIED[name]
    model, shape = build()
    path = from_torch(model, torch.rand(2, *shape), tmp_path / "m.onnx", opset)
    bounds = [mg.lipschitz_bound(each, shape).value for each in (load_foreign(path).model, model)]
    assert bounds[0] == pytest.approx(bounds[1], rel=1e-3)


def test_a_scatter_that_numbers_the_examples_is_refused_a_bound(tmp_path):
    path = from_torch(Around(overwritten), torch.rand(2, 4, 5), tmp_path / "m.onnx", 17)
    with pytest.raises(mg.UnboundedError, match="batch"):
        mg.lipschitz_bound(load_foreign(path).model, (4, 5))
