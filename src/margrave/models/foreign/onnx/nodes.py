"""From an ONNX graph to a plain list of the nodes that its logits depend on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from margrave.core import fourier
from margrave.core.capturing import is_captured
from margrave.core.extras import require
from margrave.models.foreign.onnx.fourier import recognise
from margrave.models.foreign.onnx.table import expect, operator

# Hints to the runtimes of opsets up to 6, which change no value.
OBSOLETE_ATTRIBUTES = {"consumed_inputs", "is_test"}
# No file can name this operator: a node's domain is joined to its type by a dot.
FOURIER = "verified Fourier layer"


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@operator(FOURIER)
def fourier_layer(
    x: Tensor, weight: Tensor, kind: str, size: tuple[int, int], padding: int
) -> Tensor:
    expect("input shape", tuple(x.shape[1:]), (weight.shape[1], *size))
    if is_captured():
        return getattr(fourier, f"frozen_{kind}")(x, weight, padding)
    return getattr(fourier, kind)(x, weight, fourier.centred(x, padding))


def nodes_of(graph: Any, output: str) -> tuple[list[Node], dict[str, np.ndarray]]:
    """Return the nodes that ``output`` needs, in order, and the stored constants."""
    to_array = require("onnx", "onnx").numpy_helper.to_array
    constants = {each.name: to_array(each) for each in graph.initializer}
    nodes = list(_with_swish(list(_translated(list(graph.node), constants))))
    needed, kept = {output}, []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(name for name in node.inputs if name)
            kept.append(node)
    return kept[::-1], constants


def _translated(protos: list[Any], constants: dict[str, np.ndarray]) -> Iterator[Node]:
    at = 0
    while at < len(protos):
        if found := recognise(protos, at, constants):
            layer, count = found
            geometry = {"kind": layer.kind, "size": layer.size, "padding": layer.padding}
            yield Node(
                layer.result, FOURIER, [layer.source, layer.weight], [layer.result], geometry
            )
            at += count
            continue
        proto, at = protos[at], at + 1
        attributes = {
            each.name: _value(each)
            for each in proto.attribute
            if each.name not in OBSOLETE_ATTRIBUTES
        }
        standard = proto.domain in ("", "ai.onnx") and proto.op_type != FOURIER
        kind = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        if kind == "Constant":
            ((form, value),) = attributes.items()
            dtype = np.float32 if form.startswith("value_float") else None
            constants[proto.output[0]] = np.asarray(value, dtype)
        else:
            name = proto.name or proto.output[0]
            yield Node(name, kind, list(proto.input), list(proto.output), attributes)


def _value(attribute: Any) -> Any:
    onnx = require("onnx", "onnx")
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return torch.tensor(onnx.numpy_helper.to_array(value))
    return value.decode() if isinstance(value, bytes) else value


def _with_swish(nodes: list[Node]) -> Iterator[Node]:
    """Join ``x * sigmoid(x)``, which has a bounded slope although a product in general has none."""
    gates = {node.outputs[0]: node.inputs[0] for node in nodes if node.operator == "Sigmoid"}
    for node in nodes:
        pairs = (node.inputs, node.inputs[::-1]) if node.operator == "Mul" else ()
        gated = [x for x, gate in pairs if gates.get(gate) == x]
        yield Node(node.name, "Swish", gated, node.outputs, {}) if gated else node
