"""An ``nn.Module`` that runs the nodes of an ONNX graph."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from margrave.core.errors import InputError, MargraveError
from margrave.models.foreign.onnx import sizes
from margrave.models.foreign.onnx.nodes import Node, refusal
from margrave.models.foreign.onnx.steps import Step, Value, as_weight, takes_tensors
from margrave.models.foreign.onnx.table import OPERATORS, tensor_of

# Is shown each step that runs, with its operands and results.
Watch = Callable[[Step, Sequence[Value], Sequence[Value]], None]
MEASURES = ("Shape", "Size")
CPU = torch.device("cpu")
OTHER_WAY = "Give the model as package.module:factory with --weights."
CAUSES = {
    "TreeEnsemble": "Trees are step functions: they have no gradients to attack, and no slope to "
    "bound. margrave judges neural networks and linear models.",
    "SVM": "For a linear support vector machine, export scikit-learn's LinearSVC.",
    "Quantize|QLinear|Integer$": "It is quantised. Give the model as it was before that.",
}


class Network(nn.Module):
    """Compute ``output`` from ``source``. Whatever does not depend on it is computed once, here."""

    def __init__(
        self,
        nodes: Sequence[Node],
        stored: Mapping[str, np.ndarray],
        source: str,
        output: str,
        opset: int,
        watch: Watch | None = None,
    ) -> None:
        super().__init__()
        refuse_unknown(nodes)
        self.source, self.output, self.opset = source, output, opset
        constants: dict[str, Tensor] = {}
        on_host, settings = set[str](), _settings(nodes)
        self.steps = nn.ModuleDict()
        for node in nodes:
            try:
                for name in stored.keys() & set(node.inputs) - constants.keys():
                    constants[name] = as_weight(tensor_of(stored[name]))
                live = {name for name in node.inputs if name and name not in constants}
                on_sizes = bool(live) and live <= on_host and _has_twin(node, constants, settings)
                step = Step(node, opset, constants, on_sizes)
                if not live:
                    constants |= _folded(step, watch)
                    continue
            except MargraveError:
                raise
            except Exception as error:
                raise refusal(node, error) from error
            self.steps[f"{len(self.steps)}_" + re.sub(r"\W+", "_", node.name).strip("_")] = step
            if on_sizes or node.operator in MEASURES:
                on_host.update(node.outputs)
        self.check_wiring()

    def _steps(self) -> list[Step]:
        return [step for step in self.steps.values() if isinstance(step, Step)]

    def check_wiring(self) -> None:
        """Note where each value is last used, so that ``forward`` can let it go."""
        known = {self.source}
        self.last_use: dict[str, int] = {}
        for at, step in enumerate(self._steps()):
            for place, name in enumerate(step.node.inputs):
                if name and name not in known and step.constant(place) is None:
                    raise InputError(f"Its node {step.node.name} needs {name}, which is absent.")
            known.update(step.node.outputs)
            self.last_use.update(dict.fromkeys(step.node.inputs, at))
        if self.output not in known:
            raise InputError(f"Its output {self.output} does not depend on its input.")

    def forward(self, inputs: Tensor, watch: Watch | None = None) -> Tensor:
        values: dict[str, Value] = {self.source: inputs}
        # A watched run is the first, on the CPU, so whatever goes wrong in it is the file's fault.
        refused = Exception if watch else NotImplementedError
        for at, step in enumerate(self._steps()):
            operands = list(map(values.get, step.node.inputs))
            try:
                results = step(operands, inputs.device)
            except refused as error:
                raise refusal(step.node, error) from error
            if watch:
                watch(step, operands, results)
            for name, result in zip(step.node.outputs, results, strict=False):
                if name:
                    values[name] = result
            for name in step.node.inputs:
                if self.last_use[name] == at and name != self.output:
                    values.pop(name, None)
        result = values[self.output]
        assert result is not None
        return result if isinstance(result, Tensor) else sizes.on_device(result, inputs.device)

    def value_counts(self, inputs: Tensor) -> list[int]:
        """Count the entries of each value that depends on the inputs' numbers, not just sizes."""
        counts = {self.source: inputs.numel()}

        def count(step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
            node = step.node
            read = node.inputs[:1] if node.operator == "CastLike" else node.inputs
            if node.operator not in MEASURES and counts.keys() & read:
                for name, result in zip(node.outputs, results, strict=False):
                    if name and isinstance(result, Tensor):
                        counts[name] = result.numel()

        self(inputs, count)
        return list(counts.values())

    def free_the_batch(self, example: Tensor) -> None:
        """Rewrite the reshapes of a graph made for ``len(example)`` inputs to take any number.

        This guesses that the batch stays on the first axis; the caller must check the result.
        """
        freed: dict[Step, Node] = {}

        def note(step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
            if isinstance(results[0], Tensor) and operands[0] is not None:
                node = _for_any_batch(step, operands, list(results[0].shape))
                freed.update({step: node} if node else {})

        self(example, note)
        for key, step in self.steps.items():
            if isinstance(step, Step) and step in freed:
                self.steps[key] = Step(freed[step], self.opset, {})
        self.check_wiring()


def _for_any_batch(step: Step, operands: Sequence[Value], shape: list[int]) -> Node | None:
    """Return the step's node without the batch size that its constants hold, if they do."""
    node = replace(step.node, inputs=step.node.inputs[:1], proto=None)
    has_fixed_shape = all(each is None for each in operands[1:])
    if node.operator in ("Reshape", "Squeeze", "Flatten"):
        return replace(node, operator="Reshape", attributes={"shape": [-1, *shape[1:]]})
    by_sizes = node.operator == "Resize" and len(operands) == 4 and has_fixed_shape
    if by_sizes and node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        rest = {"axes": list(range(1, len(shape))), "sizes": shape[1:]}
        return replace(node, attributes=node.attributes | rest)
    return None


def _settings(nodes: Sequence[Node]) -> set[str]:
    """Name the values that go into a setting, such as a shape, which is needed on the host."""
    names: set[str] = set()
    for node in reversed(nodes):
        passes_on = node.operator not in MEASURES and not names.isdisjoint(node.outputs)
        inputs = zip(node.inputs, takes_tensors(node), strict=True)
        names.update(name for name, as_tensor in inputs if name and (passes_on or not as_tensor))
    return names


def _has_twin(node: Node, constants: Mapping[str, Tensor], settings: set[str]) -> bool:
    if node.operator in sizes.TWINS and not settings.isdisjoint(node.outputs):
        return True
    given = [constants[name].numpy() for name in node.inputs if name in constants]
    return sizes.is_eager(node.operator, node.attributes, given)


def _folded(step: Step, watch: Watch | None) -> dict[str, Tensor]:
    operands = [None] * len(step.node.inputs)
    results = step(operands, CPU)
    folded = {
        name: as_weight(each if isinstance(each, Tensor) else tensor_of(each))
        for name, each in zip(step.node.outputs, results, strict=False)
        if name
    }
    if watch:
        watch(step, operands, results)
    return folded


def refuse_unknown(nodes: Sequence[Node]) -> None:
    unknown = {node.operator: node.name for node in nodes if node.operator not in OPERATORS}
    if unknown:
        listed = ", ".join(f"{kind} (at {name})" for kind, name in unknown.items())
        causes = (
            why for kinds, why in CAUSES.items() for each in unknown if re.search(kinds, each)
        )
        raise InputError(
            f"It uses operators that margrave cannot read: {listed}. {next(causes, OTHER_WAY)}"
        )
