"""Foreign models run on their device without the host, and an export leaves a model there."""

import numpy as np
import pytest
import torch
from onnx_files import ML, chain, from_torch, in_runtime, node, weights, write
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.models.foreign.loading import load_foreign

SHAPE = (2, 6, 6)


class Busy(nn.Module):
    """Makes the exporter write sizes, masks and positions that are computed at run time."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.GRU(5, 3, batch_first=True), nn.Linear(36, 3)

    def forward(self, x):
        x = F.interpolate(F.pad(x, (1, 1, 0, 0), "reflect"), size=(x.shape[2], 5), mode="bilinear")
        y = torch.zeros(x.shape) + torch.arange(x.shape[3]) / x.shape[2] ** 0.5
        y[:, 1] = x[:, 0]
        rows = (x + y).reshape(x.shape[0], x.shape[1] * x.shape[2], -1)
        return self.head(self.recurrent(rows)[0].flatten(1))


def resized(path):
    steps = [
        ("Resize", [None, np.float32([1, 1, 1.5, 2])], {}),
        ("Resize", [None, np.float32([1, 1, 0.5, 0.5])], {"mode": "cubic", "antialias": 1}),
        ("AveragePool", [], {"kernel_shape": [2, 2], "pads": [0, 1, 1, 0]}),
    ]
    return chain(path, steps, shape=SHAPE)


def linear_pipeline(path):
    nodes = [
        node("Flatten", ["x"], ["flat"]),
        node("Scaler", ["flat"], ["scaled"], domain=ML, offset=[0.5], scale=[2.0]),
        node("MatMul", ["scaled", "w"], ["scores"]),
    ]
    return write(path, nodes, {"w": weights(72, 3)}, shape=SHAPE)


def busy(path):
    return from_torch(Busy(), torch.rand(2, *SHAPE), path, 17)


@pytest.mark.parametrize("build", [busy, resized, linear_pipeline])
def test_an_onnx_file_runs_without_waits_or_uploads(tmp_path, device, traffic, build):
    path, inputs = build(tmp_path / "m.onnx"), torch.rand(3, *SHAPE)
    model, there = load_foreign(path).model.to(device), inputs.to(device).requires_grad_()
    with traffic() as counted:
        scores = model(there)
    assert (counted.waits, counted.uploads) == (0, 0)
    assert torch.allclose(scores.cpu(), in_runtime(path, inputs), atol=1e-2)
    assert torch.autograd.grad(scores.sum(), there)[0].any()


def test_an_onnx_file_gets_the_same_certificate_on_the_device(tmp_path, device):
    model, inputs = load_foreign(resized(tmp_path / "m.onnx")).model, torch.rand(4, *SHAPE)
    examples, threat = (inputs, model(inputs).argmax(1)), mg.Threat("l2", 1e-4)
    here = mg.certify(model, examples, threat, effort="quick")
    there = mg.certify(model.to(device), examples, threat, effort="quick")
    assert here.certified.any() and torch.allclose(here.radii, there.radii.cpu(), atol=1e-5)


def test_a_hugging_face_model_frames_its_inputs_on_the_device(tmp_path, device, traffic):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 16, "crop_pct": 0.8}')
    model, inputs = load_foreign(tmp_path).model, torch.rand(2, 3, 30, 25)
    expected, there = model(inputs), inputs.to(device)
    model.to(device)
    with traffic() as counted:
        scores = model(there)
    assert (counted.waits, counted.uploads) == (0, 0)
    assert torch.allclose(scores.cpu(), expected, atol=1e-2)


class Shifted(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + self.shift


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_an_export_runs_on_the_cpu_and_leaves_the_model_on_its_device(tmp_path, device, suffix):
    model, inputs = Shifted(2, 3).to(device), torch.rand(4, 2)
    model.shift = torch.ones(3, device=device)  # Neither a parameter nor a buffer.
    path = mg.export(model, (2,), tmp_path / f"m{suffix}", radius_output=True)
    assert model.weight.device == model.shift.device == device and model.training
    if suffix == ".onnx":
        shipped = in_runtime(path, inputs)
    else:
        shipped = torch.export.load(path).module()(inputs)[0]
    assert torch.allclose(shipped, model(inputs.to(device)).cpu(), atol=1e-2)
