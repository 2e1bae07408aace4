import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.core.errors import InputError
from margrave.exporting import onnx as onnx_format
from margrave.layers.low_rank.convert import to_low_rank
from margrave.models.foreign.loading import load_foreign
from margrave.models.transformer import vit

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

SHAPE = (2, 10, 7)
SMALL = {"width": 8, "depth": 1, "dense_width": 12, "dense_depth": 1}
THREAT = mg.Threat("l2", 0.01)


def shaken(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def in_runtime(path, inputs):
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return [torch.from_numpy(each) for each in session.run(None, {"inputs": inputs.numpy()})]


def two_layers():
    convolution = nn.Conv2d(2, 8, 3, stride=2)
    return nn.Sequential(convolution, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 4))


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows)
    return layer


@pytest.fixture(scope="module")
def bronet():
    torch.manual_seed(0)
    return shaken(mg.models.bronet(SHAPE, 3, **SMALL)).eval()


@pytest.fixture(scope="module")
def shipped(bronet, tmp_path_factory):
    path = tmp_path_factory.mktemp("shipped") / "bronet.onnx"
    return mg.export(bronet, SHAPE, path, threat=THREAT, classes="abc", radius_output=True)


def assert_same_certificate(model, path, shape):
    inputs = torch.rand(9, *shape)
    examples = (inputs, model(inputs).argmax(1))
    live, again = (
        mg.certify(each, examples, THREAT, effort="quick")
        for each in (model, load_foreign(path).model)
    )
    assert live.radii.min() > 0 and torch.allclose(again.radii, live.radii, rtol=1e-4, atol=1e-6)


def test_bronet_runs_in_onnxruntime_with_its_radius(bronet, shipped):
    inputs = torch.rand(7, *SHAPE)
    logits, radius = in_runtime(shipped, inputs)
    assert torch.allclose(logits, bronet(inputs), atol=1e-5)
    unboxed = mg.Threat("l2", 0.01, box=None)
    proved = mg.certify(bronet, (inputs, logits.argmax(1)), unboxed, effort="quick").radii
    assert torch.allclose(radius.double(), proved, atol=1e-5)


def test_the_file_is_standard_and_describes_itself(bronet, shipped):
    onnx.checker.check_model(shipped, full_check=True)
    proto = onnx.load(shipped)
    assert {node.domain for node in proto.graph.node} == {""}
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert b".py" not in shipped.read_bytes()
    constants = json.loads(proto.metadata_props[0].value)["certificate"]
    assert constants["lipschitz_bound"] == pytest.approx(mg.lipschitz_bound(bronet, SHAPE).value)
    assert "not a proof" in constants["caveat"]
    about = load_foreign(shipped).about
    assert (about.input_shape, about.classes, about.threat) == (SHAPE, tuple("abc"), THREAT)


def test_the_shipped_file_gets_the_same_certificate(bronet, shipped):
    assert_same_certificate(bronet, shipped, SHAPE)


def test_a_changed_transform_is_not_taken_for_a_fourier_layer(shipped, tmp_path):
    proto = onnx.load(shipped)
    transforms = [each for each in proto.graph.initializer if "reflect" in each.name]
    transform = next(each for each in transforms if len(each.dims) == 2)
    tripled = 3 * onnx.numpy_helper.to_array(transform)
    transform.CopyFrom(onnx.numpy_helper.from_array(tripled, transform.name))
    onnx.save(proto, tmp_path / "changed.onnx")
    changed, inputs = load_foreign(tmp_path / "changed.onnx").model, torch.rand(3, *SHAPE)
    assert torch.allclose(
        changed(inputs), in_runtime(tmp_path / "changed.onnx", inputs)[0], atol=1e-5
    )
    assert mg.lipschitz_bound(changed, SHAPE).value > 3


def test_every_other_kind_of_layer_keeps_its_certificate(tmp_path):
    convolutions = [mg.layers.conv2d(family, 4, 4) for family in ("cayley", "sll", "aol", "soc")]
    model = nn.Sequential(
        mg.layers.BROConv2d(2, 4, stride=2, boundary="circular"),
        *convolutions,
        mg.layers.MaxMin(),
        mg.layers.L2Pool2d(2),
        nn.Flatten(),
        mg.layers.linear("sll", 16, 16),
        nn.Linear(16, 3),
    )
    model = shaken(model).eval()
    assert_same_certificate(model, mg.export(model, SHAPE, tmp_path / "all.onnx"), SHAPE)


@pytest.mark.parametrize(
    "build",
    [
        lambda: to_low_rank(two_layers(), compression=0.7),
        lambda: vit(SHAPE, 4, patch=5, width=8, depth=1, heads=2),
    ],
    ids=["condlr", "vit"],
)
def test_other_architectures_match_in_onnxruntime_and_read_back(build, tmp_path):
    model, inputs = shaken(build()), torch.rand(3, *SHAPE)
    path = mg.export(model, SHAPE, tmp_path / "model.onnx")
    assert model.training
    expected = model.eval()(inputs)
    assert torch.allclose(in_runtime(path, inputs)[0], expected, atol=1e-4)
    assert torch.allclose(load_foreign(path).model(inputs), expected, atol=1e-4)


def test_a_program_runs_where_margrave_cannot_be_imported(bronet, tmp_path):
    path = mg.export(bronet, SHAPE, tmp_path / "model.pt2", classes="abc", radius_output=True)
    script = f"""
import json, sys, torch
sys.modules["margrave"] = None
files = {{"margrave.json": ""}}
module = torch.export.load({str(path)!r}, extra_files=files).module()
logits = [module(torch.full((batch, *{SHAPE}), 0.3))[0][-1].tolist() for batch in (1, 70)]
print(json.dumps([logits, json.loads(files["margrave.json"])["classes"]]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    logits, classes = json.loads(done.stdout)
    assert torch.allclose(torch.tensor(logits), bronet(torch.full((1, *SHAPE), 0.3)), atol=1e-5)
    assert classes == ["a", "b", "c"]
    with zipfile.ZipFile(path) as archive:
        graph = next(name for name in archive.namelist() if name.endswith("model.json"))
        assert b"linalg" not in archive.read(graph)


def test_radius_of_a_single_logit_in_scaled_units(tmp_path):
    threat = mg.Threat("l2", 0.1, box=None, scale=[1.0, 10.0])
    path = mg.export(
        linear([3.0, 0.4]), (2,), tmp_path / "a.onnx", threat=threat, radius_output=True
    )
    _, radius = in_runtime(path, torch.tensor([[1.0, 5.0], [-2.0, -10.0], [0.0, 0.0]]))
    assert radius.tolist() == pytest.approx([1, 2, 0])


def test_large_weights_go_into_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_format, "LARGEST_SINGLE_FILE", 100)
    model, inputs = nn.Linear(400, 3), torch.rand(2, 400)
    path = mg.export(model, (400,), tmp_path / "model.onnx")
    assert len(list(tmp_path.glob("model-*.data"))) == 1
    assert torch.allclose(load_foreign(path).model(inputs), model(inputs), atol=1e-5)


class Noisy(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn(2)


class Branching(nn.Module):
    def forward(self, inputs):
        return inputs if inputs.sum() > 0 else -inputs


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (linear([1.0, torch.nan], [0.0, 1.0]), {}, "weight holds NaN"),
        (Noisy(), {}, "differ from the model's"),
        (Branching(), {}, "Cannot export .* traced"),
        (nn.Linear(3, 2), {}, "shape"),
        (nn.Linear(2, 2), {"classes": "abc"}, "2 classes"),
        (nn.LayerNorm(2), {"radius_output": True}, "Cannot bound"),
    ],
)
def test_a_refusal_leaves_the_older_file(tmp_path, model, options, cause):
    path = tmp_path / "model.pt2"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/extra/margrave.json", "{}")
    older = path.read_bytes()
    with pytest.raises(mg.MargraveError, match=cause):
        mg.export(model, (2,), path, **options)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [older]


def test_an_unknown_format_lists_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"\.onnx, or \.pt2"):
        mg.export(nn.Linear(2, 2), (2,), tmp_path / "model.pth")
