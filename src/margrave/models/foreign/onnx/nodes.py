"""From an ONNX graph to a plain list of the nodes that its scores depend on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from margrave.core.capturing import is_captured
from margrave.core.errors import InputError
from margrave.core.extras import require
from margrave.graph import fourier
from margrave.models.foreign.onnx.fourier import recognise
from margrave.models.foreign.onnx.table import NEWEST_OPSETS, expect, operator

# A hint to the runtimes of opsets up to 5, which changes no value.
OBSOLETE_ATTRIBUTE = "consumed_inputs"
# No file can name this operator: a node's domain is joined to its type by a dot.
FOURIER = "verified Fourier layer"
CONSTANT_TYPES = {"value": None, "value_float": np.float32, "value_floats": np.float32}
CONSTANT_TYPES |= {"value_int": np.int64, "value_ints": np.int64}  # type: ignore[dict-item]


@dataclass(frozen=True)
class Node:
    """An absent input and an unused output are named "". ``proto`` is the file's own node."""

    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    proto: bytes | None = field(default=None, repr=False)


@operator(FOURIER)
def fourier_layer(
    x: Tensor, weight: Tensor, kind: str, size: tuple[int, int], padding: int
) -> Tensor:
    expect("input shape", tuple(x.shape[1:]), (weight.shape[1], *size))
    if is_captured():
        return getattr(fourier, f"frozen_{kind}")(x, weight, padding)
    return getattr(fourier, kind)(x, weight, fourier.centred(x, padding))


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def kind_of(proto: Any) -> str:
    standard = not domain_of(proto) and proto.op_type != FOURIER
    return proto.op_type if standard else f"{proto.domain}.{proto.op_type}"


def attributes_of(proto: Any) -> dict[str, Any]:
    return {each.name: _value(each) for each in proto.attribute if each.name != OBSOLETE_ATTRIBUTE}


def constant_of(proto: Any) -> np.ndarray | None:
    """Return the value of a Constant node, unless it is sparse or text."""
    if kind_of(proto) != "Constant" or len(proto.attribute) != 1:
        return None
    ((form, value),) = attributes_of(proto).items()
    return np.asarray(value, CONSTANT_TYPES[form]) if form in CONSTANT_TYPES else None


def opsets_of(model: Any) -> dict[str, int]:
    """Of two versions of one domain, the later holds."""
    imports = sorted(model.opset_import, key=lambda each: each.version)
    return {domain_of(each): each.version for each in imports}


def nodes_of(graph: Any, output: str) -> tuple[list[Node], dict[str, np.ndarray]]:
    """Return the nodes that ``output`` needs, in order, and the stored constants."""
    to_array = require("onnx", "onnx").numpy_helper.to_array
    constants = {each.name: to_array(each) for each in graph.initializer}
    needed, kept = {output}, []
    for node in reversed(list(_translated(list(graph.node), constants))):
        if needed.intersection(node.outputs):
            kept.append(replace(node, outputs=[o if o in needed else "" for o in node.outputs]))
            needed.update(name for name in node.inputs if name)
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
        if (constant := constant_of(proto)) is not None:
            constants[proto.output[0]] = constant
            continue
        ends = _without_absent_ends(proto.input), _without_absent_ends(proto.output)
        name = proto.name or next(filter(None, proto.output), "")
        yield Node(name, kind_of(proto), *ends, attributes_of(proto), proto.SerializeToString())


def _without_absent_ends(names: Sequence[str]) -> list[str]:
    names = list(names)
    while names and not names[-1]:
        names.pop()
    return names


def _value(attribute: Any) -> Any:
    onnx = require("onnx", "onnx")
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [each.decode() if isinstance(each, bytes) else each for each in value]
    return value.decode() if isinstance(value, bytes) else value


def definition_of(proto: Any, opsets: Mapping[str, int]) -> Any:
    """Return what the file's opset defines under the node's name, if we know that version."""
    defs, domain = require("onnx", "onnx").defs, domain_of(proto)
    if domain not in opsets:
        raise NotImplementedError("the file does not say which opset it belongs to")
    opset = opsets[domain]
    if opset > (defs.onnx_ml_opset_version() if domain else defs.onnx_opset_version()):
        raise NotImplementedError(f"the installed onnx does not know opset {opset}; upgrade it")
    try:
        schema = defs.get_schema(proto.op_type, opset, domain)
    except defs.SchemaError:
        raise NotImplementedError(f"opset {opset} has no such operator") from None
    if schema.since_version > NEWEST_OPSETS[domain]:
        raise NotImplementedError(f"its version of opset {schema.since_version} is not supported")
    return schema


def check_form(node: Node, opsets: Mapping[str, int]) -> None:
    """Refuse what the node's own opset does not define, since one function serves all opsets."""
    if node.proto is None:
        return
    proto = require("onnx", "onnx").NodeProto.FromString(node.proto)
    try:
        schema = definition_of(proto, opsets)
        where = f"in opset {opsets[domain_of(proto)]}"
        for attribute in proto.attribute:
            defined = schema.attributes.get(attribute.name)
            if defined is None or attribute.type != int(defined.type):
                raise NotImplementedError(f"it has no such attribute {attribute.name} {where}")
        if len(node.inputs) > schema.max_input or len(node.outputs) > schema.max_output:
            raise NotImplementedError(f"it has too many inputs or outputs {where}")
    except NotImplementedError as error:
        raise refusal(node, error) from None


def refusal(node: Node, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return InputError(f"Cannot run the ONNX node {node.name} ({node.operator}): {reason}.")
