"""The ONNX format, with standard operators only."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from margrave.core.errors import InputError, warn
from margrave.core.extras import require
from margrave.core.files import replacing
from margrave.exporting.freezing import FrozenFourier
from margrave.models.foreign.about import KEY
from margrave.models.foreign.onnx.checking import runtime_session
from margrave.models.foreign.onnx.fourier import FourierLayer
from margrave.models.foreign.onnx.reading import read_onnx

OPSET = 20
# A protobuf message ends at 2 GiB; larger weights go into a second file.
LARGEST_SINGLE_FILE = 2**31 - 2**26
SMALLEST_EXTERNAL_BYTES = 1024


class Fourier(FrozenFourier):
    """Holds a Fourier layer's place through torch's exporter, whose optimizer would rewrite it."""

    def forward(self, images: Tensor) -> Tensor:
        channels = self.weight.shape[1 if self.kind == "reflect" else 2]
        return torch.onnx.ops.symbolic(
            f"{KEY}::{self.kind}",
            (images, self.weight),
            {"size": list(self.window.size), "padding": self.window.offset},
            dtype=images.dtype,
            shape=(images.shape[0], channels, *self.window.size),
            version=1,
        )


def write(
    program: ExportedProgram, outputs: list[str], metadata: str, scratch: Path, path: Path
) -> None:
    onnx = require("onnx", "onnx")
    require("onnxscript", "onnx")
    converted = torch.onnx.export(
        program,
        input_names=["inputs"],
        output_names=outputs,
        dynamic_shapes=({0: "batch"},),
        opset_version=OPSET,
        verbose=False,
    )
    assert converted is not None
    proto = converted.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # They would ship the paths of this machine.
    graph.ClearField("value_info")
    _spell_out_fourier_layers(proto)
    onnx.helper.set_model_props(proto, {KEY: metadata})
    if sum(len(each.raw_data) for each in graph.initializer) > LARGEST_SINGLE_FILE:
        _move_weights_beside(graph, path)
    scratch.write_bytes(proto.SerializeToString())


def opened(path: Path) -> Callable[[Tensor], list[Tensor]]:
    session = runtime_session(path)
    return lambda inputs: list(map(torch.tensor, session.run(None, {"inputs": inputs.numpy()})))


def as_module(path: Path, shape: tuple[int, ...]) -> nn.Module | None:
    """Read the file as a recipient's margrave would, which checks it against onnxruntime too."""
    try:
        return read_onnx(path, shape)[0]
    except InputError as error:
        warn(f"Only the file's final outputs were checked. {error.__cause__ or error}")
        return None


def _spell_out_fourier_layers(proto: Any) -> None:
    onnx, graph = require("onnx", "onnx"), proto.graph
    weights = {each.name: each for each in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.domain != KEY:
            nodes.append(node)
            continue
        size, padding = (onnx.helper.get_node_attr_value(node, key) for key in ("size", "padding"))
        layer = FourierLayer(node.op_type, tuple(size), padding, *node.input, *node.output)
        spelt, constants = layer.spelt_out(onnx.numpy_helper.to_array(weights[layer.weight]))
        nodes += spelt
        graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    standard = [each for each in proto.opset_import if each.domain != KEY]
    for field, kept in ((graph.node, nodes), (proto.opset_import, standard)):
        del field[:]
        field.extend(kept)


def _move_weights_beside(graph: Any, path: Path) -> None:
    """Name the second file after its content, so that an older export keeps its own."""
    helper = require("onnx", "onnx").external_data_helper
    large = [each for each in graph.initializer if len(each.raw_data) >= SMALLEST_EXTERNAL_BYTES]
    digest = hashlib.sha256()
    for tensor in large:
        digest.update(tensor.raw_data)
    name = f"{path.stem}-{digest.hexdigest()[:12]}.data"
    with replacing(path.with_name(name)) as scratch, scratch.open("wb") as file:
        for tensor in large:
            helper.set_external_data(tensor, name, file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
