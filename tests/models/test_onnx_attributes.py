"""Every attribute, value, output and opset is read as onnxruntime reads it, or refused by name."""

import random

import numpy as np
import pytest
import torch
from onnx_files import IMAGE, chain, in_runtime, node, onnx, weights, write

import margrave as mg
from margrave.core.errors import InputError, MargraveWarning
from margrave.models.foreign.loading import load_foreign
from margrave.models.foreign.onnx.table import OPERATORS

pytestmark = pytest.mark.filterwarnings("error::margrave.core.errors.MargraveWarning")


def random_resize(rng):
    mode = rng.choice(["nearest", "linear", "cubic"])
    grids = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": rng.choice([*grids, "asymmetric"]),
    }
    if mode == "nearest":
        roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        attributes["nearest_mode"] = rng.choice(roundings)
    else:
        attributes["antialias"] = rng.choice([0, 0, 1])
    if mode == "cubic":
        attributes |= {
            "exclude_outside": rng.randrange(2),
            "cubic_coeff_a": rng.choice([-0.5, -0.75]),
        }
    if rng.randrange(2):
        factors = [rng.choice([0.2, 0.5, 0.6, 0.75, 1, 1.5, 2, 2.3, 3]) for _ in range(2)]
        return "Resize", [None, np.float32([1, 1, *factors])], attributes
    sizes = [rng.randint(1, 15), rng.randint(1, 15)]
    return "Resize", [None, None, sizes], attributes | {"axes": [2, 3]}


def random_window(rng):
    kind = rng.choice(["AveragePool", "MaxPool", "LpPool", "Conv", "ConvTranspose"])
    kernel = [rng.randint(1, 3), rng.randint(1, 3)]
    attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, 4), rng.randint(1, 3)]}
    if rng.randrange(3):
        attributes["pads"] = [rng.randrange(side) for side in 2 * kernel]
    else:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    if not rng.randrange(4):
        attributes["dilations"] = [rng.randint(1, 2), 2]
    if kind.startswith("Conv"):
        return kind, [weights(4, 4, *kernel), weights(4)], attributes
    if kind == "AveragePool":
        attributes["count_include_pad"] = rng.randrange(2)
    return kind, [], attributes | {"ceil_mode": rng.randrange(2)}


@pytest.mark.parametrize(("draw", "least"), [(random_resize, 135), (random_window, 120)])
def test_random_attributes_are_read_right_or_refused(tmp_path, draw, least):
    rng, inputs, read = random.Random(0), torch.randn(2, *IMAGE), 0
    for _ in range(150):
        step = draw(rng)
        path = chain(tmp_path / "m.onnx", [step], opset=19)
        try:
            model = load_foreign(path).model
        except InputError as error:
            assert step[0] in str(error)
            continue
        assert torch.allclose(model(inputs), in_runtime(path, inputs), atol=1e-4), step
        read += 1
    assert read >= least


def test_nearest_resize_with_default_attributes_is_bounded(tmp_path):
    path = chain(tmp_path / "m.onnx", [("Resize", [None, np.float32([1, 1, 2, 2])], {})])
    # Each pixel is written four times.
    assert mg.lipschitz_bound(load_foreign(path).model, IMAGE).value == pytest.approx(2)


@pytest.mark.parametrize(
    "attributes", [{"mode": "cubic", "exclude_outside": 1}, {"mode": "linear", "antialias": 1}]
)
def test_a_resize_is_bounded_as_the_matrix_that_onnxruntime_applies(tmp_path, attributes):
    steps = [("Resize", [None, np.float32([1, 1, 2, 0.5])], attributes)]
    path = chain(tmp_path / "m.onnx", steps, shape=(1, 4, 6))
    matrix = in_runtime(path, torch.eye(24).view(24, 1, 4, 6))
    bound = mg.lipschitz_bound(load_foreign(path).model, (1, 4, 6)).value
    assert bound == pytest.approx(float(torch.linalg.matrix_norm(matrix, 2)), rel=1e-4)


SAME = {"kernel_shape": [1, 1], "strides": [3, 3], "auto_pad": "SAME_UPPER"}
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.mark.parametrize(
    ("opset", "step", "cause"),
    [
        (18, ("AveragePool", [], SAME), "auto_pad=SAME_UPPER is ambiguous"),
        (18, ("AveragePool", [], SAME | {"auto_pad": "SAME"}), "auto_pad=SAME is not"),
        (18, ("Resize", [np.zeros(8, "f"), np.ones(4, "f")], CROP), "tf_crop_and_resize"),
        (18, ("Resize", [None, np.ones(4, "f")], {"mode": "area"}), "mode=area"),
        (18, ("DepthToSpace", [], {"blocksize": 2, "mode": "RCD"}), "mode=RCD"),
        (18, ("Conv", [weights(1, 4, 2, 2)], {"kernel_shape": [3, 3]}), "kernel_shape"),
        (18, ("ReduceSum", [], {"keepdims": 2}), "keepdims=2"),
        (18, ("ReduceSum", [], {"axes": [1]}), "no such attribute axes in opset 18"),
        (11, ("ReduceSum", [[1]], {}), "too many inputs"),
        (18, ("Softmax", [], {"opset": 11}), "opset"),
        (13, ("Gelu", [], {}), "opset 13 has no such operator"),
        (6, ("Dropout", [], {}), "is_test=0"),
        (6, ("Add", [weights(4)], {"broadcast": 1, "axis": 1}), "axis"),
        (99, ("Relu", [], {}), "opset 99"),
        (18, ("Cast", [], {"to": 16}), "to=16"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, opset, step, cause):
    with pytest.raises(InputError, match=rf"\({step[0]}\).*{cause}"):
        load_foreign(chain(tmp_path / "m.onnx", [step], opset=opset))


def test_an_optional_output_is_refused_only_where_it_is_used(tmp_path):
    pool = node("MaxPool", ["x"], ["y", "places"], kernel_shape=[2, 2])
    assert load_foreign(write(tmp_path / "a.onnx", [pool])).model(torch.ones(1, *IMAGE)).min() == 1
    with pytest.raises(InputError, match=r"\(MaxPool\): its output number 2"):
        load_foreign(write(tmp_path / "b.onnx", [pool, node("Cast", ["places"], ["z"], to=1)]))


def test_batch_statistics_asked_for_by_outputs_are_refused(tmp_path):
    norm = node("BatchNormalization", ["x", *"cccc"], ["y", "m", "v", "sm", "sv"])
    with pytest.raises(InputError, match="outputs=5"):
        load_foreign(write(tmp_path / "m.onnx", [norm], {"c": np.ones(4, "f")}, opset=9))


def number(value):
    return [np.float32([value])]


MISREAD = ("Tanh", [], {})
BLINDFOLDS = {
    "small outputs": [MISREAD, ("Mul", number(1e-9), {})],
    "a huge bias": [MISREAD, ("Add", number(1e9), {})],
    "a saturated softmax": [
        MISREAD,
        ("Add", [np.float32([90, 0, 0, 0, 0, 0])], {}),
        ("Softmax", [], {}),
    ],
    "dead units before": [("Sub", number(2), {}), ("Relu", [], {}), MISREAD],
    "dead units after": [MISREAD, ("Sub", number(2), {}), ("Relu", [], {})],
    "small operands": [("Mul", number(1e-4), {}), MISREAD],
}


@pytest.mark.parametrize("blindfold", BLINDFOLDS)
@pytest.mark.parametrize("shape", [IMAGE, (4, "height", 6)])
def test_a_misread_node_cannot_be_hidden(tmp_path, monkeypatch, blindfold, shape):
    path, inputs = (
        chain(tmp_path / "m.onnx", BLINDFOLDS[blindfold], shape=shape),
        torch.rand(2, *IMAGE),
    )
    assert torch.allclose(load_foreign(path).model(inputs), in_runtime(path, inputs))
    monkeypatch.setitem(OPERATORS, "Tanh", OPERATORS["Sin"])
    with pytest.raises(InputError, match=r"different values at its node v\d \(Tanh\)"):
        load_foreign(path).model(inputs)


def test_terms_that_cancel_are_no_mismatch(tmp_path):
    steps = [("LayerNormalization", [np.ones(6, "f")], {}), ("ReduceMean", [[-1]], {})]
    assert load_foreign(chain(tmp_path / "m.onnx", steps)).model(torch.rand(2, *IMAGE)).max() < 1e-5


def test_a_fixed_batch_is_not_lifted_behind_a_softmax_if_examples_would_mix(tmp_path):
    nodes = [
        node("ReduceMean", ["x"], ["mean"]),
        node("Mul", ["mean", "first"], ["part"]),
        node("Add", ["x", "part"], ["sum"]),
        node("Add", ["sum", "bias"], ["logits"]),
        node("Softmax", ["logits"], ["chances"]),
    ]
    stored = {"first": np.float32([1, 0]), "bias": np.float32([30, 0])}
    path, inputs = write(tmp_path / "m.onnx", nodes, stored, shape=(2,), batch=1), torch.rand(3, 2)
    inputs[0] -= 31
    expected = torch.cat([in_runtime(path, each) for each in inputs.split(1)])
    assert torch.allclose(load_foreign(path).model(inputs), expected)


@pytest.mark.parametrize("statistic", ["ReduceMean", "ReduceMax", "ReduceMin"])
def test_a_statistic_of_one_whole_image_is_not_taken_across_a_batch(tmp_path, statistic):
    nodes = [
        node(statistic, ["x"], ["level"]),
        node("Sub", ["x", "level"], ["centred"]),
        node("Flatten", ["centred"], ["flat"]),
        node("MatMul", ["flat", "weight"], ["logits"]),
    ]
    shape, stored = (3, 224, 224), {"weight": weights(3 * 224 * 224, 2)}
    path = write(tmp_path / "m.onnx", nodes, stored, shape=shape, batch=1)
    inputs = torch.rand(2, *shape) / 2
    inputs[1] += 0.5
    expected = torch.cat([in_runtime(path, each) for each in inputs.split(1)])
    assert torch.allclose(load_foreign(path).model(inputs), expected, atol=0.05)


def test_a_statistic_that_noise_saturates_is_not_taken_across_a_batch(tmp_path):
    nodes = [
        node("Clip", ["x", "low", "high"], ["clipped"]),
        node("ReduceMax", ["clipped"], ["level"]),
        node("Div", ["clipped", "level"], ["scaled"]),
        node("Flatten", ["scaled"], ["logits"]),
    ]
    stored = {"low": np.float32(0.1), "high": np.float32(0.7)}
    path = write(tmp_path / "m.onnx", nodes, stored, batch=1)
    inputs = torch.stack([torch.full(IMAGE, 0.2), torch.full(IMAGE, 0.6)])
    expected = torch.cat([in_runtime(path, each) for each in inputs.split(1)])
    assert torch.allclose(load_foreign(path).model(inputs), expected)


def test_a_number_where_onnxruntime_has_none_is_a_mismatch(tmp_path, monkeypatch):
    path = chain(tmp_path / "m.onnx", [("Sub", number(2), {}), ("Sqrt", [], {})])
    with pytest.warns(MargraveWarning, match="no finite score"):
        load_foreign(path)

    def root_of_the_size(x: torch.Tensor):
        return x.abs().sqrt()

    monkeypatch.setitem(OPERATORS, "Sqrt", root_of_the_size)
    with pytest.raises(InputError, match=r"different values.*Sqrt"):
        load_foreign(path)


def test_bytes_are_pixels_from_0_to_1(tmp_path, capsys):
    steps = [
        ("Transpose", [], {"perm": [0, 3, 1, 2]}),
        ("Cast", [], {"to": 1}),
        ("Div", number(51), {}),
    ]
    path = chain(tmp_path / "m.onnx", steps, shape=(5, 4, 3), kind=2)
    model, pixels = load_foreign(path).model, torch.randint(256, (2, 3, 5, 4), dtype=torch.uint8)
    assert "multiplied by 255" in capsys.readouterr().err
    expected = in_runtime(path, pixels.permute(0, 2, 3, 1).contiguous())
    assert torch.allclose(model(pixels / 255), expected)
    assert mg.lipschitz_bound(model, (3, 5, 4)).value == pytest.approx(5)
    wrapping = [("Add", [np.uint8([200])], {}), ("Cast", [], {"to": 1})]
    with pytest.raises(InputError, match=r"\(Add\) computes on uint8"):
        load_foreign(chain(tmp_path / "m.onnx", wrapping, kind=2))


def test_tokens_and_several_inputs_get_their_true_cause(tmp_path):
    lookup = [node("Gather", ["table", "x"], ["y"])]
    path = write(tmp_path / "m.onnx", lookup, {"table": weights(9, 2)}, shape=(5,), kind=7)
    with pytest.raises(InputError, match=r"whole numbers \(x\), such as tokens"):
        load_foreign(path)
    proto = onnx.load(write(path, [node("Add", ["x", "mask"], ["y"])]))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("mask", 1, ["n", *IMAGE]))
    onnx.save(proto, path)
    with pytest.raises(InputError, match=r"2 inputs \(x, mask\)"):
        load_foreign(path)
