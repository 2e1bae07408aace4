"""Small ONNX files for tests, and onnxruntime as their oracle."""

import warnings

import numpy as np
import pytest
import torch

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

IMAGE = (4, 7, 6)
ML = "ai.onnx.ml"
node = onnx.helper.make_node


def weights(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def write(path, nodes, stored=None, *, shape=IMAGE, batch="n", opset=18, kind=1, outputs=None):
    """Write a graph with the input x. ``outputs`` maps names to types; by default, the last."""
    helper = onnx.helper
    source = helper.make_tensor_value_info("x", kind, [batch, *shape])
    results = [
        helper.make_tensor_value_info(name, each, None)
        if each
        else helper.make_empty_tensor_value_info(name)
        for name, each in (outputs or {nodes[-1].output[0]: 1}).items()
    ]
    stored = [onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in (stored or {}).items()]
    graph = helper.make_graph(nodes, "test", [source], results, stored)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(ML, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def chain(path, steps, **options):
    """Write nodes (operator, constant inputs, attributes) that each take the one before."""
    nodes, stored = [], {}
    for at, (operator, constants, attributes) in enumerate(steps):
        names = ["" if each is None else f"c{at}_{n}" for n, each in enumerate(constants)]
        stored |= {name: each for name, each in zip(names, constants, strict=True) if name}
        nodes.append(
            node(operator, [f"v{at}" if at else "x", *names], [f"v{at + 1}"], **attributes)
        )
    return write(path, nodes, stored, **options)


def all_in_runtime(path, inputs):
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: inputs.numpy()})


def in_runtime(path, inputs):
    return torch.from_numpy(all_in_runtime(path, inputs)[0]).flatten(1)


def from_torch(model, inputs, path, opset, *, any_batch=True):
    """Write a module with PyTorch's older exporter, which spells out more than the newer one."""
    axes = {"x": {0: "n"}} if any_batch else {}
    options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (inputs,), path, dynamo=False, **options)
    return path
