"""Graphs in the forms that skl2onnx writes, judged against onnxruntime's labels."""

import numpy as np
import pytest
import torch
from onnx_files import ML, all_in_runtime, node, write

import margrave as mg
from margrave.core.errors import InputError
from margrave.models.foreign.loading import load_foreign

pytestmark = pytest.mark.filterwarnings("error:onnxruntime")

W = np.float32([[1.0, -2.0, 0.5], [0.5, 1.0, -1.5]])
B = np.float32([0.1, -0.2, 0.3])
NAMES = ["setosa", "versicolor", "virginica"]
NUMBERS = {"one": np.float32(1), "minus": np.float32(-1), "row": [1], "flat": [-1]}
STRINGS, WHOLE, TABLE = 8, 7, None


def linear_classifier(source, w, b, transform, **labels):
    weights = {"coefficients": w.T.ravel().tolist(), "intercepts": b.tolist()}
    how = {"post_transform": transform, "domain": ML}
    return node(
        "LinearClassifier", [source], ["label", "scores"], "linear", **weights, **labels, **how
    )


def labelled(scores):
    return [
        node("ArgMax", [scores], ["best"], axis=1),
        node("ArrayFeatureExtractor", ["classes", "best"], ["chosen"], domain=ML),
        node("Reshape", ["chosen", "flat"], ["label"]),
    ]


def affine():
    return [node("MatMul", ["x", "w"], ["product"]), node("Add", ["product", "b"], ["z"])]


def logistic_regression():
    nodes = [
        node(
            "Imputer",
            ["x"],
            ["full"],
            domain=ML,
            imputed_value_floats=[0.0],
            replaced_value_float=np.nan,
        ),
        node("ArrayFeatureExtractor", ["full", "columns"], ["swapped"], domain=ML),
        node("Scaler", ["swapped"], ["scaled"], domain=ML, offset=[1.0, 0.0], scale=[2.0, 2.0]),
        linear_classifier("scaled", W[::-1] / 2, B + W[1], "SOFTMAX", classlabels_strings=NAMES),
        node("Normalizer", ["scores"], ["chances"], domain=ML, norm="L1"),
        node("ZipMap", ["chances"], ["table"], domain=ML, classlabels_strings=NAMES),
    ]
    return nodes, {"columns": [1, 0]}, {"label": STRINGS, "table": TABLE}, NAMES


def linear_svc():
    w, b = W[:, :1] * [-1, 1], B[:1] * [-1, 1]
    nodes = [
        linear_classifier("x", w, b, "NONE", classlabels_ints=[3, 7]),
        node("ArrayFeatureExtractor", ["scores", "row"], ["decision"], domain=ML),
    ]
    return nodes, {}, {"label": WHOLE, "decision": 1}, ["3", "7"]


def binary_perceptron():
    nodes = [
        *affine(),
        node("Sigmoid", ["z"], ["p"]),
        node("Sub", ["one", "p"], ["q"]),
        node("Concat", ["q", "p"], ["chances"], axis=1),
        *labelled("chances"),
    ]
    stored = {"w": W[:, :1], "b": B[:1], "classes": [3, 7]}
    return nodes, stored, {"label": WHOLE, "chances": 1}, ["3", "7"]


def stochastic_gradient():
    nodes = [
        *affine(),
        node("Mul", ["z", "minus"], ["negated"]),
        node("Exp", ["negated"], ["power"]),
        node("Add", ["power", "one"], ["odds"]),
        node("Reciprocal", ["odds"], ["p"]),
        node("ReduceSum", ["p", "row"], ["sum"]),
        node("Cast", ["sum"], ["some"], to=9),
        node("Not", ["some"], ["none"]),
        node("Cast", ["none"], ["empty"], to=1),
        node("Add", ["p", "empty"], ["above"]),
        node("Mul", ["empty", "three"], ["filler"]),
        node("Add", ["sum", "filler"], ["below"]),
        node("Div", ["above", "below"], ["chances"]),
        *labelled("chances"),
    ]
    stored = {"w": W, "b": B, "three": np.float32(3), "classes": np.array(NAMES, object)}
    return nodes, stored, {"label": STRINGS, "chances": 1}, NAMES


def written(path, build):
    nodes, stored, outputs, classes = build()
    return write(path, nodes, NUMBERS | stored, shape=(2,), outputs=outputs), classes


@pytest.mark.parametrize(
    "build", [logistic_regression, linear_svc, binary_perceptron, stochastic_gradient]
)
def test_a_linear_model_is_certified_up_to_its_boundary(tmp_path, build):
    (path, classes), inputs = written(tmp_path / "m.onnx", build), torch.randn(20, 2)
    foreign = load_foreign(path)
    assert list(foreign.about.classes) == classes
    labels = torch.tensor([classes.index(str(each)) for each in all_in_runtime(path, inputs)[0]])
    found = mg.certify(foreign.model, (inputs, labels), mg.Threat("l2", 0.01, box=None))
    assert found.clean_accuracy == 1 and len(labels.unique()) == len(classes)
    w, b = torch.tensor(W), torch.tensor(B)
    if len(classes) == 2:
        w, b = w[:, :1] * torch.tensor([0, 1]), b[:1] * torch.tensor([0, 1])
    scores = inputs @ w + b
    distances = (scores.amax(1, True) - scores) / torch.cdist(w.T, w.T)[labels]
    nearest = distances.nan_to_num(torch.inf).amin(1).double()
    assert (found.radii <= nearest * 1.0001).all() and (found.radii > 0).all()
    if build is not stochastic_gradient:  # Its sigmoids saturate, so they stay in the model.
        assert torch.allclose(found.radii, nearest, atol=1e-4)


def test_trees_are_refused_by_name(tmp_path):
    forest = node("TreeEnsembleClassifier", ["x"], ["label", "scores"], domain=ML)
    table = node("ZipMap", ["scores"], ["table"], domain=ML, classlabels_int64s=[0, 1])
    for outputs in ({"label": WHOLE, "table": TABLE}, {"label": WHOLE}):
        with pytest.raises(InputError, match=r"TreeEnsembleClassifier.*step functions"):
            load_foreign(write(tmp_path / "m.onnx", [forest, table], shape=(2,), outputs=outputs))
