import io
import random

import numpy as np
import pytest
import torch
from onnx_files import IMAGE, chain, from_torch, in_runtime, onnx, weights
from torch import nn

import margrave as mg
from margrave.core.errors import InputError
from margrave.models.foreign.loading import load_foreign

POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
OPERATORS = [
    (18, "Conv", [weights(6, 2, 3, 2), weights(6)], {"group": 2, "pads": [1, 0, 2, 1]}),
    (9, "Conv", [weights(3, 4, 2, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    (9, "Conv", [weights(3, 4, 2, 2)], {"auto_pad": "SAME_UPPER"}),
    (18, "Conv", [weights(3, 4, 3, 3)], {"dilations": [2, 1], "pads": [2, 1, 2, 1]}),
    (18, "ConvTranspose", [weights(4, 2, 3, 3)], {"strides": [2, 2], "pads": [0, 1, 1, 0]}),
    (18, "MaxPool", [], POOL | {"ceil_mode": 1}),
    (9, "MaxPool", [], POOL | {"pads": [0, 0, 2, 1]}),
    (18, "AveragePool", [], POOL | {"pads": [1, 1, 1, 1]}),
    (18, "AveragePool", [], POOL | {"pads": [0, 1, 2, 0]}),
    (18, "AveragePool", [], POOL | {"pads": [0, 1, 2, 0], "count_include_pad": 1}),
    (18, "GlobalAveragePool", [], {}),
    (18, "GlobalMaxPool", [], {}),
    (7, "BatchNormalization", [weights(4)] * 3 + [weights(4) ** 2], {"epsilon": 0.1}),
    (18, "InstanceNormalization", [weights(4)] * 2, {}),
    (21, "GroupNormalization", [weights(4)] * 2, {"num_groups": 2}),
    (18, "LayerNormalization", [weights(7, 6)] * 2, {"axis": 2}),
    (9, "LRN", [], {"size": 3, "alpha": 0.5}),
    (9, "Softmax", [], {}),
    (13, "Softmax", [], {"axis": 1}),
    (9, "LogSoftmax", [], {"axis": 2}),
    (9, "Clip", [], {"min": -0.5, "max": 0.3}),
    (13, "Clip", [None, np.float32(0.3)], {}),
    (9, "PRelu", [weights(4, 1, 1)], {}),
    (9, "PRelu", [weights(6)], {}),
    *((20, name, [], {}) for name in ("Selu", "Elu", "Gelu", "HardSigmoid", "LeakyRelu", "Mish")),
    (9, "Dropout", [], {"ratio": 0.5}),
    (9, "Pad", [], {"pads": [0, 1, 0, 2, 0, 0, 1, -1], "value": 0.5}),
    (18, "Pad", [[1, 2], None, [2]], {"mode": "reflect"}),
    (19, "Pad", [[0, 0, 1, 2, 0, 0, 2, 0]], {"mode": "wrap"}),
    (9, "Slice", [], {"starts": [1], "ends": [-1], "axes": [2]}),
    (18, "Slice", [[-2, 0], [-(2**63), 2**63 - 1], [2, 3], [-2, 2]], {}),
    (18, "Gather", [-1], {"axis": 1}),
    (18, "Gather", [[[0, -1], [2, 2]]], {"axis": 2}),
    (18, "Reshape", [[0, -1, 0]], {}),
    (9, "Unsqueeze", [], {"axes": [4, 1]}),
    (9, "ReduceMean", [], {"axes": [2, 3], "keepdims": 0}),
    (18, "ReduceL2", [[-1]], {}),
    (18, "Tile", [[1, 1, 2, 1]], {}),
    (18, "DepthToSpace", [], {"blocksize": 2}),
    (18, "Resize", [None, np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
    (9, "Upsample", [np.float32([1, 1, 2, 2])], {}),
    (18, "MatMul", [weights(6, 3)], {}),
    (18, "Mod", [np.float32(0.7)], {"fmod": 1}),
    (18, "Div", [np.float32(3)], {}),
    (18, "Max", [weights(6), np.float32(0)], {}),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", OPERATORS, ids=lambda case: f"{case[1]}-{case[0]}")
def test_operators_match_onnxruntime(tmp_path, case):
    path, inputs = chain(tmp_path / "m.onnx", [case[1:]], opset=case[0]), torch.randn(3, *IMAGE)
    assert torch.allclose(load_foreign(path).model(inputs), in_runtime(path, inputs), atol=1e-5)


def test_a_fixed_batch_takes_any_batch_and_is_bounded(tmp_path):
    steps = [
        ("SpaceToDepth", [], {"blocksize": 2}),
        ("Reshape", [[1, -1]], {}),
        ("Gemm", [np.eye(8, 3, dtype=np.float32), weights(1, 3)], {"alpha": 2.0, "beta": 0.5}),
    ]
    path = chain(tmp_path / "m.onnx", steps, shape=(2, 2, 2), batch=1, opset=8)
    model, inputs = load_foreign(path, std=0.25).model, torch.rand(5, 2, 2, 2)
    expected = torch.cat([in_runtime(path, 4 * each) for each in inputs.split(1)])
    assert torch.allclose(model(inputs), expected, atol=1e-6)
    assert mg.lipschitz_bound(model, (2, 2, 2)).value == pytest.approx(8)


def test_a_graph_that_relies_on_its_batch_of_one_is_fed_one_by_one(tmp_path):
    path = chain(tmp_path / "m.onnx", [("ReduceSum", [[0, 2, 3]], {})], batch=1)
    inputs = torch.rand(3, *IMAGE)
    assert torch.allclose(load_foreign(path).model(inputs), inputs.sum((2, 3)))


class Tangled(nn.Module):
    """Makes the old exporter write arithmetic on sizes."""

    def __init__(self):
        super().__init__()
        self.token, self.head = nn.Parameter(torch.randn(1, 1, 42)), nn.Linear(210, 3)

    def forward(self, x):
        rows = nn.functional.silu(x).view(x.size(0), x.size(1), x.size(2) * x.size(3))
        rows = torch.cat([self.token.expand(x.size(0), -1, -1), rows], 1)
        return self.head(rows.view(rows.size(0), -1))


@pytest.mark.parametrize(("opset", "any_batch"), [(9, True), (13, True), (13, False)])
def test_files_of_the_old_torch_exporter(tmp_path, opset, any_batch):
    model, inputs = Tangled(), torch.rand(4, *IMAGE)
    path = from_torch(model, inputs[:1], tmp_path / "m.onnx", opset, any_batch=any_batch)
    read = load_foreign(path).model
    assert torch.allclose(read(inputs), model(inputs), atol=1e-5)
    bounds = [mg.lipschitz_bound(each, IMAGE).value for each in (read, model)]
    assert bounds[0] == pytest.approx(bounds[1], rel=1e-4)


def test_the_layout_follows_the_data(tmp_path):
    inputs, flatten = torch.rand(2, 3, 5, 4), [("Flatten", [], {})]
    last = load_foreign(chain(tmp_path / "last.onnx", flatten, shape=(5, 4, 3)), mean=[0, 0, 1])
    expected = inputs.permute(0, 2, 3, 1) - torch.tensor([0, 0, 1])
    assert last.about.input_shape == (3, 5, 4) and torch.equal(
        last.model(inputs), expected.flatten(1)
    )
    for shape in [(60,), (3, "height", "width")]:
        path = chain(tmp_path / "other.onnx", flatten, shape=shape)
        assert torch.equal(
            load_foreign(path, input_shape=(3, 5, 4)).model(inputs), inputs.flatten(1)
        )
        with pytest.raises(InputError, match=r"data have shape \(1, 5, 4\)"):
            load_foreign(path, input_shape=(1, 5, 4))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("Det", [], {}), ("NonZero", [], {})], "Det .*, NonZero"),
        ([("Relu", [], {"domain": "com.example"})], "com.example.Relu"),
        ([("Relu", [], {"slope": 2})], "slope"),
        ([("Dropout", [np.float32(0.5), True], {})], "training_mode"),
        ([("Mul", [np.float32([np.nan])], {})], "NaN"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, steps, cause):
    with pytest.raises(InputError, match=cause):
        load_foreign(chain(tmp_path / "m.onnx", steps))


def test_a_reading_that_onnxruntime_contradicts_is_refused(tmp_path, monkeypatch):
    from margrave.models.foreign.onnx.table import OPERATORS

    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Relu"])
    with pytest.raises(InputError, match="different logits"):
        load_foreign(chain(tmp_path / "m.onnx", [("Tanh", [], {})]))


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_weights_outside_the_folder_are_not_read(tmp_path, way):
    (tmp_path / "inner").mkdir()
    (tmp_path / "private").write_bytes(weights(6).tobytes())
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "private")
    path = chain(tmp_path / "inner" / "m.onnx", [("Mul", [weights(6)], {})])
    proto = onnx.load(path)
    location = {"parent": "../private", "absolute": str(tmp_path / "private"), "link": "link"}[way]
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    proto.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        load_foreign(path)


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_end_in_a_model_or_in_our_error(tmp_path):
    steps = [OPERATORS[0][1:], ("MaxPool", [], POOL), ("Reshape", [[1, -1]], {})]
    path = chain(tmp_path / "m.onnx", steps, batch=1)
    sound, rng, refused = path.read_bytes(), random.Random(0), 0
    for content in [b"", b"<html>Not found</html>", sound[:-30]]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"m\.onnx"):
            load_foreign(path)
    for _ in range(200):
        file = io.BytesIO(sound)
        file.seek(rng.randrange(len(sound)))
        file.write(rng.randbytes(1))
        path.write_bytes(file.getvalue())
        try:
            load_foreign(path)
        except InputError:
            refused += 1
    assert refused > 40


def test_resnet2b_matches_onnxruntime_on_real_images(real_data):
    path = real_data / "models" / "cifar10_resnet2b_adv.onnx"
    inputs = mg.load_data(real_data / "cifar-10-batches-bin").test.batch(slice(4))[0]
    expected = torch.cat([in_runtime(path, each) for each in inputs.split(1)])
    assert torch.allclose(load_foreign(path).model(inputs), expected, atol=1e-5)
