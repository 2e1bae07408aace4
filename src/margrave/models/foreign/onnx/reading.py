"""Open an ONNX file as a model that takes any batch, and check it against onnxruntime."""

import copy
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from margrave.core.capturing import is_traced
from margrave.core.errors import InputError, warn
from margrave.core.extras import require
from margrave.core.progress import note
from margrave.data.limits import MAX_VALUES_PER_EXAMPLE
from margrave.data.storage import reading
from margrave.models.foreign.about import KEY, About
from margrave.models.foreign.onnx import ends
from margrave.models.foreign.onnx.checking import (
    NodeCheck,
    agree,
    first_line,
    nudge,
    runtime_session,
)
from margrave.models.foreign.onnx.network import Network, Watch, refuse_unknown
from margrave.models.foreign.onnx.nodes import check_form, nodes_of, opsets_of
from margrave.models.foreign.onnx.table import FLOAT_TYPES

BRIGHTEST_BYTE = 255


class Arranged(nn.Module):
    """Hand inputs over as the file wants them: channels last, flat, as bytes, in its float type.

    A ``shape`` of None leaves the inputs' own.
    """

    def __init__(
        self, network: nn.Module, shape: Sequence[int] | None, channels_last: bool, file: "File"
    ) -> None:
        super().__init__()
        self.shape, self.channels_last = shape and tuple(shape), channels_last
        self.takes_bytes = file.takes_bytes
        floats = (each.dtype for each in network.parameters() if each.is_floating_point())
        if next(floats, None) != file.dtype:
            # Callers take the device and the type of the inputs from the first weight.
            self.placement = nn.Parameter(torch.zeros(1, dtype=file.dtype), requires_grad=False)
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        if self.channels_last:
            inputs = inputs.permute(0, 2, 3, 1)
        if self.shape and inputs.shape[1:] != self.shape:
            inputs = inputs.reshape(inputs.shape[0], *self.shape)
        logits = self.network(inputs * BRIGHTEST_BYTE if self.takes_bytes else inputs)
        return logits.flatten(1) if logits.ndim > 2 else logits


class OpenSized(Arranged):
    """A file that leaves its size open, and is checked at each size when it first meets it."""

    def __init__(self, network: nn.Module, file: "File") -> None:
        super().__init__(network, None, False, file)
        self.path, self.checked = file.path.absolute(), set[tuple[int, ...]]()

    def forward(self, inputs: Tensor) -> Tensor:
        # A capture runs the model on real inputs before it traces it.
        if not is_traced() and (shape := tuple(inputs.shape[1:])) not in self.checked:
            # Torch's modes belong to a thread, so the caller's do not reach the check.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(read_onnx, self.path, shape).result()
            self.checked.add(shape)
        return super().forward(inputs)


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


def read_onnx(
    path: Path, input_shape: Sequence[int] | None, *, as_written: bool = False
) -> tuple[nn.Module, About]:
    """``input_shape`` is that of the inputs to come, channels first, if it is known.

    ``as_written`` keeps the values of the file's first output, and not just the order of scores.
    """
    with reading(path, "an ONNX model"), torch.no_grad():
        proto = _load(path)
        text = {each.key: each.value for each in proto.metadata_props}.get(KEY)
        about = About.from_json(text, path) if text else About()
        try:
            file = File(proto, path, as_written)
            model, shape = file.model(input_shape or about.input_shape)
        except InputError as error:
            raise InputError(f"Cannot use {path}. {error}") from error
    if input_shape is None:  # With a shape, the file is being opened for the second time.
        file.announce_guesses()
    classes = about.classes or file.scores.classes
    return model.eval(), replace(about, input_shape=shape, classes=classes)


class File:
    """An ONNX file with its input and its scores found, and its nodes known to be readable."""

    def __init__(self, proto: Any, path: Path, as_written: bool = False) -> None:
        self.path, self.opsets, graph = path, opsets_of(proto), proto.graph
        self.source = ends.the_input(graph)
        self.takes_bytes = self.source.type.tensor_type.elem_type == ends.BYTES
        if self.takes_bytes:
            ends.widen_bytes(graph, self.source)
        self.dtype = getattr(torch, FLOAT_TYPES[self.source.type.tensor_type.elem_type])
        ends.skip_imputers(graph, self.source)
        self.scores = ends.Head(graph).scores(as_written)
        onnx = require("onnx", "onnx")
        graph.ClearField("output")
        graph.output.append(onnx.helper.make_empty_tensor_value_info(self.scores.unsquashed))
        self.for_runtime = proto.SerializeToString()
        onnx.load_external_data_for_model(proto, str(path.parent))
        self.nodes, self.stored = nodes_of(graph, self.scores.name)
        refuse_unknown(self.nodes)
        for node in self.nodes:
            check_form(node, self.opsets)

    def announce_guesses(self) -> None:
        if self.takes_bytes:
            note(f"{self.path} takes uint8, so inputs from 0 to 1 are multiplied by 255 for it.")
        if among := self.scores.guessed_among:
            note(
                f"Of the outputs of {self.path} ({', '.join(among)}), the first is taken as the "
                'scores. To choose another, name it "logits".'
            )

    def model(self, input_shape: Sequence[int] | None) -> tuple[nn.Module, tuple[int, ...] | None]:
        check = NodeCheck(self.opsets)
        wiring = (self.source.name, self.scores.name, self.opsets.get("", 0))
        network = Network(self.nodes, self.stored, *wiring, check)
        batch, *declared = (each.dim_value for each in self.source.type.tensor_type.shape.dim)
        if input_shape is None and min(declared) <= 0:
            return OpenSized(InPieces(network, batch) if batch > 0 else network, self), None
        ours, theirs, channels_last = _shapes(declared, input_shape)
        if max(batch, 1) * math.prod(theirs) > MAX_VALUES_PER_EXAMPLE:
            raise InputError(f"Its input is past the limit of {MAX_VALUES_PER_EXAMPLE:,} values.")
        probe = self._noise(batch if batch > 0 else 2, theirs)
        self._compare_with_runtime(network, probe, check)
        model = self._for_any_batch(network, probe) if batch > 0 else network
        return Arranged(model, theirs, channels_last, self), ours

    def _noise(self, count: int, shape: Sequence[int]) -> Tensor:
        noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(count))
        return (noise * BRIGHTEST_BYTE if self.takes_bytes else noise).to(self.dtype)

    def _unsquashed(self, network: Network, inputs: Tensor, watch: Watch | None = None) -> Tensor:
        """Run the network, and return its scores before any final softmax or sigmoid."""
        found = {network.source: inputs}

        def keep(step: Any, operands: Any, results: Any) -> None:
            if watch:
                watch(step, operands, results)
            if self.scores.unsquashed in step.node.outputs:
                found.update(zip(step.node.outputs, results, strict=False))

        network(inputs, keep)
        return torch.as_tensor(found[self.scores.unsquashed])

    def _compare_with_runtime(self, network: Network, probe: Tensor, check: NodeCheck) -> None:
        ours = self._unsquashed(network, probe, check)
        unchecked = {f"our reading of its {kind}": why for kind, why in check.unchecked.items()}
        try:
            session = runtime_session(self.for_runtime, self.path.parent)
            (theirs,) = session.run(None, {self.source.name: probe.numpy()})
        except Exception as error:  # onnxruntime's errors share no narrower class.
            unchecked = unchecked or {"the wiring of its nodes": first_line(error)}
        else:
            nudged = partial(self._unsquashed, network, nudge(probe))
            if not agree(ours, torch.tensor(theirs), nudged):
                raise InputError("margrave and onnxruntime compute different logits from it.")
            if not ours.isfinite().any():
                warn(
                    f"{self.path} gives no finite score for inputs from 0 to 1, so the wiring of "
                    "its nodes is unchecked."
                )
        for what, why in unchecked.items():
            warn(f"onnxruntime cannot run all of {self.path}, so {what} is unchecked: {why}")

    def _for_any_batch(self, network: Network, probe: Tensor) -> nn.Module:
        """Lift a fixed batch size if that gives the same scores, and the same differences."""
        in_pieces = InPieces(network, len(probe))
        freed = copy.deepcopy(network, {id(each): each for each in network.parameters()})
        inputs = self._noise(3 * len(probe), probe.shape[1:])
        pieces = [self._unsquashed(network, piece) for piece in inputs.split(len(probe))]
        try:
            freed.free_the_batch(probe)
            theirs = torch.cat([each.reshape(len(probe), -1) for each in pieces])
            ours = self._unsquashed(freed, inputs).reshape(theirs.shape)
            final = freed(inputs)
            rows = final.flatten(1) if final.ndim > 1 else final[:, None]
            # What all examples share, such as a large bias, must not hide how they differ.
            gap, spread = (ours - theirs).abs().max(), (theirs - theirs[0]).abs().max()
            rounding = 64 * torch.finfo(theirs.dtype).eps * theirs.abs().max()
            works = gap <= 1e-2 * spread + rounding and agree(rows, in_pieces(inputs))
            works = works and self._keeps_examples_apart(freed, probe, inputs)
        except (InputError, RuntimeError, IndexError):
            works = False
        return freed if works else in_pieces

    def _keeps_examples_apart(self, network: Network, probe: Tensor, inputs: Tensor) -> bool:
        """Tell whether no example's scores depend on the others in its batch.

        A statistic across the batch may be the same for all noise, as a maximum after a clip is.
        It shows as a value that does not grow with the batch. Other mixing shows when all examples
        but one are swapped for inputs of another range.
        """
        few, many = (network.value_counts(x) for x in (probe, inputs))
        if many != [count * len(inputs) // len(probe) for count in few]:
            return False
        at, others = len(inputs) // 2, 8 * inputs - 3 * inputs.max()
        others[at] = inputs[at]
        a, b = (self._unsquashed(network, x).reshape(len(x), -1)[at] for x in (inputs, others))
        return torch.allclose(a, b, 0, 0, equal_nan=True)


def _load(path: Path) -> Any:
    """Return the model without its external weights, once they are known to be in its folder."""
    onnx = require("onnx", "onnx")
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    if not proto.graph.node:
        raise InputError(f"{path} holds no ONNX graph.")
    if proto.functions:
        proto = require("onnx.inliner", "onnx").inline_local_functions(proto)
    stored = [each.name for each in proto.graph.initializer]
    computed = [name for node in proto.graph.node for name in node.output if name]
    known = {*stored, *(each.name for each in proto.graph.input), ""}
    known.update(each.values.name for each in proto.graph.sparse_initializer)
    if len({*stored, *computed}) < len(stored) + len(computed) or known.intersection(computed):
        raise InputError(f"{path} is damaged: it gives one name to two values.")
    for node in proto.graph.node:
        if absent := set(node.input) - known:
            raise InputError(f"{path} is damaged: it uses {min(absent)} before it computes it.")
        known.update(node.output)
    constants = (each.t for node in proto.graph.node for each in node.attribute)
    for tensor in (*proto.graph.initializer, *constants):
        if onnx.external_data_helper.uses_external_data(tensor):
            location = onnx.external_data_helper.ExternalDataInfo(tensor).location
            if not (path.parent / location).resolve().is_relative_to(path.parent.resolve()):
                raise InputError(f"{path} keeps weights in {location}, outside its own folder.")
    return proto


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
