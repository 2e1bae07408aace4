"""Open an ONNX file as a model that takes any batch, and check it against onnxruntime."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from margrave.core.errors import InputError, MargraveWarning
from margrave.core.extras import require
from margrave.data.limits import MAX_VALUES_PER_EXAMPLE
from margrave.data.storage import reading
from margrave.models.foreign.about import KEY, About
from margrave.models.foreign.onnx.layout import FLOAT_TYPES
from margrave.models.foreign.onnx.network import Network
from margrave.models.foreign.onnx.nodes import nodes_of

TOLERANCE = 1e-3


class Arranged(nn.Module):
    """Lay inputs out as the file wants them: channels last, or flat, or with axes of length 1."""

    def __init__(self, network: nn.Module, shape: Sequence[int], channels_last: bool) -> None:
        super().__init__()
        self.network, self.shape, self.channels_last = network, tuple(shape), channels_last

    def forward(self, inputs: Tensor) -> Tensor:
        if self.channels_last:
            inputs = inputs.permute(0, 2, 3, 1)
        if inputs.shape[1:] != self.shape:
            inputs = inputs.reshape(inputs.shape[0], *self.shape)
        logits = self.network(inputs)
        return logits.flatten(1) if logits.ndim > 2 else logits


class InPieces(nn.Module):
    """Feed a network that takes only ``batch`` inputs at once. It can be attacked, not bounded."""

    def __init__(self, network: nn.Module, batch: int) -> None:
        super().__init__()
        self.network, self.batch = network, batch

    def forward(self, inputs: Tensor) -> Tensor:
        filler = inputs[:1].expand(-len(inputs) % self.batch, *inputs.shape[1:])
        pieces = torch.cat([inputs, filler]).split(self.batch)
        rows = [self.network(piece).reshape(self.batch, -1) for piece in pieces]
        return torch.cat(rows)[: len(inputs)]


def read_onnx(path: Path, input_shape: Sequence[int] | None) -> tuple[nn.Module, About]:
    """``input_shape`` is that of the inputs to come, channels first, if it is known.

    A file that leaves its size open is checked against onnxruntime only once that is given.
    """
    with reading(path, "an ONNX model"):
        proto = _load(path)
        text = {each.key: each.value for each in proto.metadata_props}.get(KEY)
        about = About.from_json(text, path) if text else About()
        try:
            model, shape = _model(proto, path, input_shape or about.input_shape)
        except InputError as error:
            raise InputError(f"Cannot use {path}. {error}") from error
    return model.eval(), replace(about, input_shape=shape)


def _model(
    proto: Any, path: Path, input_shape: Sequence[int] | None
) -> tuple[nn.Module, tuple[int, ...] | None]:
    source, output = _ends(proto.graph)
    opset = next(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx"))
    network = Network(*nodes_of(proto.graph, output), source.name, output, opset)
    batch, *declared = (each.dim_value for each in source.type.tensor_type.shape.dim)
    if input_shape is None and min(declared) <= 0:
        return network, None
    ours, theirs, channels_last = _shapes(declared, input_shape)
    if max(batch, 1) * math.prod(theirs) > MAX_VALUES_PER_EXAMPLE:
        raise InputError(f"Its input is past the limit of {MAX_VALUES_PER_EXAMPLE:,} values.")
    dtype = FLOAT_TYPES[source.type.tensor_type.elem_type]
    probe = _noise(batch if batch > 0 else 2, theirs, dtype)
    _compare_with_runtime(network, probe, path)
    model = _for_any_batch(network, probe) if batch > 0 else network
    return Arranged(model, theirs, channels_last), ours


def _noise(count: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(count)).to(dtype)


def runtime_session(
    path: Path, outputs: list[str] | None = None
) -> Callable[[Tensor], list[Tensor]]:
    """Return the function that runs the file in onnxruntime, on the CPU."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensor) -> list[Tensor]:
        results = session.run(outputs, {session.get_inputs()[0].name: inputs.numpy()})
        return [torch.from_numpy(np.asarray(each)) for each in results]

    return run


def _load(path: Path) -> Any:
    onnx = require("onnx", "onnx")
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    if not proto.graph.node:
        raise InputError(f"{path} holds no ONNX graph.")
    names = [name for node in proto.graph.node for name in node.output if name]
    names += [each.name for each in proto.graph.initializer]
    if len(set(names)) < len(names):
        raise InputError(f"{path} is damaged: it gives one name to two values.")
    if proto.functions:
        proto = require("onnx.inliner", "onnx").inline_local_functions(proto)
    constants = (each.t for node in proto.graph.node for each in node.attribute)
    for tensor in (*proto.graph.initializer, *constants):
        if onnx.external_data_helper.uses_external_data(tensor):
            location = onnx.external_data_helper.ExternalDataInfo(tensor).location
            if not (path.parent / location).resolve().is_relative_to(path.parent.resolve()):
                raise InputError(f"{path} keeps weights in {location}, outside its own folder.")
    onnx.load_external_data_for_model(proto, str(path.parent))
    return proto


def _ends(graph: Any) -> tuple[Any, str]:
    """Return the one input, and the name of the output that holds the logits."""
    stored = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in FLOAT_TYPES:
        names = ", ".join(each.name for each in inputs) or "none"
        raise InputError(f"It must have one input, of floats, but has: {names}.")
    if len(inputs[0].type.tensor_type.shape.dim) < 2:
        raise InputError("Its input must have a batch axis and at least one more.")
    floats = [each.name for each in graph.output if each.type.tensor_type.elem_type in FLOAT_TYPES]
    if not floats:
        raise InputError("It has no output of floats to take as the logits.")
    return inputs[0], "logits" if "logits" in floats else floats[0]


def _shapes(
    declared: list[int], given: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    """Return our input shape, the file's, and whether the file has its channels last."""

    def fits(shape: Sequence[int]) -> bool:
        sides = zip(declared, shape, strict=False)
        return len(shape) == len(declared) and all(a <= 0 or a == b for a, b in sides)

    if given is None:
        last = len(declared) == 3 and declared[2] in (1, 3) and declared[0] > 3
        given = (declared[2], *declared[:2]) if last else declared
    ours = tuple(given)
    if fits(ours):
        return ours, ours, False
    if len(ours) == 3 and fits(last_shape := (*ours[1:], ours[0])):
        return ours, last_shape, True
    long, long_declared = ([side for side in each if side != 1] for each in (ours, declared))
    flat = min(len(long), len(long_declared)) <= 1 and math.prod(ours) == math.prod(declared)
    if min(declared) > 0 and (long == long_declared or flat):
        return ours, tuple(declared), False
    wanted = ", ".join(str(side) if side > 0 else "any" for side in declared)
    raise InputError(f"It takes inputs of shape ({wanted}), but the data have shape {ours}.")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = max(TOLERANCE, 20 * torch.finfo(theirs.dtype).eps) * max(
        1, float(theirs.abs().max())
    )
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0, atol=tolerance)


def _compare_with_runtime(network: Network, probe: Tensor, path: Path) -> None:
    for name, weight in network.named_parameters():
        if weight.isnan().any():
            raise InputError(f"The weight {name} holds NaN.")
    ours = network(probe)
    require("onnxruntime", "onnx")
    try:
        (theirs,) = runtime_session(path, [network.output])(probe)
    except Exception as error:  # onnxruntime's errors share no narrower class.
        reason = str(error).strip().partition("\n")[0]
        message = f"onnxruntime cannot run {path}, so our reading of it is unchecked: {reason}"
        warnings.warn(message, MargraveWarning, stacklevel=2)
        return
    if not _agree(ours, theirs):
        raise InputError("margrave and onnxruntime compute different logits from it.")


def _for_any_batch(network: Network, probe: Tensor) -> nn.Module:
    in_pieces, freed = InPieces(network, len(probe)), copy.deepcopy(network)
    others = _noise(len(probe) + 2, probe.shape[1:], probe.dtype)
    try:
        freed.free_the_batch(probe)
        logits = freed(others)
        works = _agree(logits.flatten(1) if logits.ndim > 1 else logits[:, None], in_pieces(others))
    except (RuntimeError, IndexError):
        works = False
    return freed if works else in_pieces
