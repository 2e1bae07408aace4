"""Compare our reading of an ONNX file with onnxruntime's.

The final outputs alone show little: a softmax saturates, a large bias drowns the rest, and dead
units hide what follows them. So each node is first compared alone, with noise in place of both its
operands and its weights, and relative to the size of its own result. A run of the whole graph
then checks the wiring, on the scores before any final softmax or sigmoid.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.core.extras import require
from margrave.models.foreign.onnx.network import CPU
from margrave.models.foreign.onnx.nodes import definition_of, domain_of
from margrave.models.foreign.onnx.steps import Step, Value

TOLERANCE = 1e-3
# The oldest versions that onnxruntime runs, and that hold every type we read.
OLDEST_OPSET = 7
IR_VERSION = 8


def runtime_session(model: Path | bytes, folder: Path | None = None, optimise: bool = True) -> Any:
    """Open a model in onnxruntime, on the CPU. ``folder`` holds the external weights of bytes."""
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads() if optimise else 1
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    source = model if isinstance(model, bytes) else str(model)
    return runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def agree(ours: Tensor, theirs: Tensor, nudged: Callable[[], Tensor] | None = None) -> bool:
    """Tell whether two results differ by no more than rounding, relative to their own size.

    Where terms cancel, rounding is large beside the result. ``nudged`` gives our result for
    operands that differ in their last digits, which measures how large.
    """
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point() or not ours.numel():
        return torch.equal(ours, theirs)
    usable = ours.isfinite()
    if not theirs[usable].isfinite().all():  # A proof would be about numbers that never come out.
        return False

    def size(values: Tensor) -> float:
        return float(values.where(usable, 0).nan_to_num(0, 0, 0).abs().max())

    gap = size(ours.double() - theirs)
    allowed = max(TOLERANCE, 20 * torch.finfo(ours.dtype).eps) * size(theirs)
    return gap <= allowed or bool(nudged and gap <= allowed + 8 * size(nudged() - ours))


def nudge(values: Tensor) -> Tensor:
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    return (values * (1 + 4 * torch.finfo(values.dtype).eps * noise)).to(values.dtype)


class NodeCheck:
    """Watches a network's first run, and compares each distinct node with onnxruntime's.

    ``unchecked`` says, for each operator that onnxruntime could not run, why not.
    """

    def __init__(self, opsets: Mapping[str, int]) -> None:
        require("onnxruntime", "onnx")
        self.opsets, self.generator = opsets, torch.Generator().manual_seed(0)
        self.seen: set[object] = set()
        self.unchecked: dict[str, str] = {}

    def __call__(self, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
        node = step.node
        if node.proto is None:
            return
        given = [step.constant(at) if each is None else each for at, each in enumerate(operands)]
        free = [
            isinstance(each, Tensor) and each.is_floating_point() and step.takes_tensor[at]
            for at, each in enumerate(given)
        ]
        proto = self._alone(step)
        fixed = (
            None if a else np.asarray(each).tobytes() for a, each in zip(free, given, strict=True)
        )
        forms = ((each.shape, each.dtype) for each in given if each is not None)
        key = (proto.SerializeToString(), step.on_sizes, *fixed, *forms)
        if key in self.seen:
            return
        self.seen.add(key)
        session = None
        # Signed noise reaches both sides of an activation; positive noise suits roots and logs.
        for signed in (True, False) if any(free) else (True,):
            values = [
                self._noise(each.shape, signed, is_weight=operands[at] is None)  # type: ignore[union-attr]
                if free[at]
                else _in_float32(each)
                for at, each in enumerate(given)
            ]
            feed = {f"in{at}": np.asarray(v) for at, v in enumerate(values) if v is not None}
            try:
                session = session or self._session(proto, feed, node.outputs)
                theirs = session.run(None, feed)
            except Exception as error:  # onnxruntime's errors share no narrower class.
                self.unchecked[node.operator] = first_line(error)
                return
            self._compare(step, values, free, theirs)

    def _noise(self, shape: Sequence[int], signed: bool, *, is_weight: bool) -> Tensor:
        """Weights are kept small enough that a recurrent layer neither saturates nor explodes."""
        terms = max(1, shape[-1]) if is_weight and len(shape) > 1 else 1
        if signed:
            spread = terms**-0.5 if is_weight else 3
            return spread * torch.randn(shape, generator=self.generator)
        return (0.1 + torch.rand(shape, generator=self.generator)) / terms

    def _alone(self, step: Step) -> Any:
        """Return the file's node with names that do not tell it from its like."""
        onnx, node = require("onnx", "onnx"), step.node
        own = onnx.NodeProto.FromString(node.proto)
        proto = onnx.NodeProto(op_type=own.op_type, domain=domain_of(own), attribute=own.attribute)
        proto.input.extend(f"in{at}" if name else "" for at, name in enumerate(node.inputs))
        proto.output.extend(f"out{at}" for at in range(len(node.outputs)))
        proto.name = ",".join(str(at) for at, name in enumerate(node.outputs) if name)
        return proto

    def _session(self, proto: Any, feed: dict[str, np.ndarray], outputs: list[str]) -> Any:
        helper, domain = require("onnx", "onnx").helper, domain_of(proto)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for name, v in feed.items()
        ]
        used = [
            helper.make_empty_tensor_value_info(f"out{at}") for at, n in enumerate(outputs) if n
        ]
        # The operator's own version lets onnxruntime run it even if the file's opset is too new.
        own = definition_of(proto, self.opsets).since_version
        versions = {"": OLDEST_OPSET, domain: max(own, min(self.opsets[domain], OLDEST_OPSET))}
        opsets = [helper.make_opsetid(*each) for each in versions.items()]
        graph = helper.make_graph([proto], "node", inputs, used)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return runtime_session(model.SerializeToString(), optimise=False)

    def _compare(self, step: Step, values: list[Any], free: list[bool], theirs: list[Any]) -> None:
        def run(operands: list[Any]) -> list[Tensor]:
            named = zip(step.node.outputs, step(operands, CPU), strict=False)
            return [_tensor(result) for name, result in named if name]

        def nudged(at: int) -> Tensor:
            return run([nudge(v) if a else v for a, v in zip(free, values, strict=True)])[at]

        for at, (ours, other) in enumerate(zip(run(values), theirs, strict=True)):
            if not agree(ours, _tensor(other), partial(nudged, at)):
                raise InputError(
                    f"margrave and onnxruntime compute different values at its node "
                    f"{step.node.name} ({step.node.operator}), so they could give different logits."
                )


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _in_float32(value: Value) -> Value:
    """onnxruntime has most of its operators only in float32."""
    if isinstance(value, Tensor):
        return value.float() if value.is_floating_point() else value.detach()
    return value.astype(np.float32) if value is not None and value.dtype.kind == "f" else value


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
