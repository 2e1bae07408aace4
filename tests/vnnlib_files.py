"""A small regression model as an ONNX file, and properties of it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def tent(path):
    """Write the model with the outputs 1 - |a| - |b| and a."""
    stored = {
        "first": [[1, -1, 0, 0], [0, 0, 1, -1]],
        "last": [[-1, 1], [-1, -1], [-1, 0], [-1, 0]],
        "bias": [1, 0],
    }
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["z"]),
        helper.make_node("Relu", ["z"], ["h"]),
        helper.make_node("Gemm", ["h", "last", "bias"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(name, 1, [1, 2])] for name in "xy")
    weights = [numpy_helper.from_array(np.float32(v), name) for name, v in stored.items()]
    graph, opsets = helper.make_graph(nodes, "tent", *ends, weights), [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def write_property(folder, formula):
    """Assert ``formula`` on the square from -1 to 1."""
    declared = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    path = folder / "p.vnnlib"
    path.write_text(f"{declared}(assert (and (<= -1 X_0 1) (<= -1 X_1 1)))\n(assert {formula})\n")
    return path
