"""An ``nn.Module`` that runs the nodes of an ONNX graph."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.models.foreign.onnx import arithmetic, layout, windows  # noqa: F401
from margrave.models.foreign.onnx.nodes import Node
from margrave.models.foreign.onnx.table import OPERATORS

LARGEST_FOLDED = 2**28


class Step(nn.Module):
    """One node, which owns its constant inputs: tensors as parameters, the rest as they are."""

    def __init__(
        self, node: Node, opset: int, constants: Mapping[str, Tensor], on_sizes: bool
    ) -> None:
        super().__init__()
        self.node, self.on_sizes = node, on_sizes
        self.attributes = dict(node.attributes)
        self.takes_tensor = [False] * len(node.inputs)
        self.takes_number = [False] * len(node.inputs)
        if not on_sizes:
            self._read_signature(opset)
        self.plain: dict[int, Any] = {}
        for at, name in enumerate(node.inputs):
            if (value := constants.get(name)) is None:
                continue
            beside_a_signal = not all(each in constants for each in node.inputs)
            is_number = self.takes_number[at] and value.ndim == 0 and (beside_a_signal or at)
            if on_sizes:
                self.plain[at] = value.numpy().astype(object)
            elif self.takes_tensor[at] and not is_number:
                self.register_parameter(f"input{at}", value)  # type: ignore[arg-type]
            else:
                self.plain[at] = value.tolist()

    def _read_signature(self, opset: int) -> None:
        signature = inspect.signature(OPERATORS[self.node.operator])
        context = {"opset": opset, "outputs": len(self.node.outputs)}
        self.attributes |= {key: context[key] for key in context if key in signature.parameters}
        try:
            signature.bind(*self.node.inputs, **self.attributes)
        except TypeError as error:
            raise NotImplementedError(f"its form is not supported ({error})") from None
        positional = [
            each for each in signature.parameters.values() if each.kind < each.KEYWORD_ONLY
        ]
        for at in range(len(self.node.inputs)):
            annotation = positional[min(at, len(positional) - 1)].annotation
            self.takes_tensor[at] = Tensor in (annotation, *get_args(annotation))
            self.takes_number[at] = float in get_args(annotation)

    def forward(self, *operands: Any) -> Sequence[Any]:
        """Take a value for each of the node's inputs, with None for a constant."""
        arguments = [self._argument(at, operand) for at, operand in enumerate(operands)]
        if self.on_sizes:
            result = layout.ON_SIZES[self.node.operator](*arguments, **self.attributes)
            return [np.asarray(result, object)]
        result = OPERATORS[self.node.operator](*arguments, **self.attributes)
        return result if isinstance(result, tuple | list) else [result]

    def _argument(self, at: int, operand: Any) -> Any:
        if operand is None:
            return self.plain[at] if at in self.plain else getattr(self, f"input{at}", None)
        if isinstance(operand, Tensor):
            return operand if self.takes_tensor[at] else operand.tolist()
        if self.on_sizes:
            return operand
        return torch.tensor(operand.tolist()) if self.takes_tensor[at] else operand.tolist()


class Network(nn.Module):
    """Compute ``output`` from ``source``. Whatever does not depend on it is computed once, here."""

    def __init__(
        self,
        nodes: Sequence[Node],
        stored: Mapping[str, np.ndarray],
        source: str,
        output: str,
        opset: int,
    ) -> None:
        super().__init__()
        _refuse_unknown(nodes)
        self.source, self.output, self.opset = source, output, opset
        used = {name for node in nodes for name in node.inputs}
        constants = {name: _parameter(torch.tensor(stored[name])) for name in used & set(stored)}
        sizes: set[str] = set()
        self.steps = nn.ModuleDict()
        for node in nodes:
            live = {name for name in node.inputs if name and name not in constants}
            on_sizes = bool(live) and live <= sizes and _is_on_whole_numbers(node, constants)
            try:
                step = Step(node, opset, constants, on_sizes)
                if not live:
                    folded = map(_parameter, step(*[None] * len(node.inputs)))
                    constants.update(zip(node.outputs, folded, strict=False))
            except Exception as error:
                raise _refusal(node, error) from error
            if live:
                self.steps[f"{len(self.steps)}_" + re.sub(r"\W+", "_", node.name).strip("_")] = step
                if on_sizes or node.operator == "Shape":
                    sizes.update(node.outputs)
        self._check_wiring(set(constants))

    def _steps(self) -> list[Step]:
        return [step for step in self.steps.values() if isinstance(step, Step)]

    def _check_wiring(self, constants: set[str]) -> None:
        """Note where each value is last used, so that ``forward`` can let it go."""
        known = {self.source, "", *constants}
        self.last_use: dict[str, int] = {}
        for at, step in enumerate(self._steps()):
            if missing := set(step.node.inputs) - known:
                raise InputError(
                    f"Its node {step.node.name} needs {min(missing)}, which is absent."
                )
            known.update(step.node.outputs)
            self.last_use.update(dict.fromkeys(step.node.inputs, at))
        if self.output not in known - constants:
            raise InputError(f"Its output {self.output} does not depend on its input.")

    def forward(self, inputs: Tensor) -> Tensor:
        return self._run(inputs)

    def _run(self, inputs: Tensor, shapes: dict[Step, torch.Size] | None = None) -> Tensor:
        values: dict[str, Any] = {self.source: inputs}
        for at, step in enumerate(self._steps()):
            try:
                results = step(*map(values.get, step.node.inputs))
            except NotImplementedError as error:
                raise _refusal(step.node, error) from error
            values.update(zip(filter(None, step.node.outputs), results, strict=False))
            if shapes is not None and isinstance(results[0], Tensor):
                shapes[step] = results[0].shape
            for name in step.node.inputs:
                if self.last_use[name] == at and name != self.output:
                    values.pop(name, None)
        return values[self.output]

    def free_the_batch(self, example: Tensor) -> None:
        """Rewrite the reshapes of a graph made for ``len(example)`` inputs to take any number.

        This guesses that the batch stays on the first axis; the caller must check the result.
        """
        shapes: dict[Step, torch.Size] = {}
        self._run(example, shapes)
        for key, step in self.steps.items():
            if not isinstance(step, Step) or step not in shapes:
                continue
            if step.node.operator in ("Reshape", "Squeeze", "Flatten"):
                shape = {"shape": [-1, *shapes[step][1:]]}
                node = replace(step.node, operator="Reshape", attributes=shape)
                self.steps[key] = Step(replace(node, inputs=node.inputs[:1]), self.opset, {}, False)
        self._check_wiring({name for step in self._steps() for name in _constant_names(step)})


def _constant_names(step: Step) -> list[str]:
    inputs = enumerate(step.node.inputs)
    return [name for at, name in inputs if at in step.plain or hasattr(step, f"input{at}")]


def _parameter(value: Tensor | np.ndarray) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.tensor(value.tolist(), dtype=torch.long)
    if tensor.numel() > LARGEST_FOLDED:
        raise InputError(f"It has a constant of more than {LARGEST_FOLDED:,} values.")
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


def _is_on_whole_numbers(node: Node, constants: Mapping[str, Tensor]) -> bool:
    if node.operator == "ConstantOfShape":
        return "value" in node.attributes and node.attributes["value"].dtype == torch.int64
    if node.operator not in layout.ON_SIZES or node.attributes.get("to") in layout.FLOAT_TYPES:
        return False
    return not any(constants[name].is_floating_point() for name in node.inputs if name in constants)


def _refuse_unknown(nodes: Sequence[Node]) -> None:
    unknown = {node.operator: node.name for node in nodes if node.operator not in OPERATORS}
    if unknown:
        listed = ", ".join(f"{kind} (at {name})" for kind, name in unknown.items())
        raise InputError(
            f"It uses operators that margrave cannot read: {listed}. "
            "Give the model as package.module:factory with --weights."
        )


def _refusal(node: Node, error: Exception) -> InputError:
    return InputError(f"Cannot run the ONNX node {node.name} ({node.operator}): {error}")
