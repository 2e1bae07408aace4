"""One node of an ONNX graph as a module, bound to the signature of its operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, get_args, get_origin

import numpy as np
import torch
from torch import Tensor, nn

from margrave.models.foreign.onnx import (  # noqa: F401  Each adds its operators to the table.
    arithmetic,
    classical,
    indexing,
    layout,
    recurrent,
    reductions,
    resizing,
    sizes,
    windows,
)
from margrave.models.foreign.onnx.nodes import Node
from margrave.models.foreign.onnx.table import OPERATORS, expect, tensor_of

# A tensor, or sizes on the host. None stands for a constant, which the step holds itself.
Value = Tensor | np.ndarray | None
LARGEST_CONSTANT = 2**28


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _allows(parameter: inspect.Parameter, kind: type) -> bool:
    return kind in (parameter.annotation, *get_args(parameter.annotation))


def input_parameters(node: Node) -> list[inspect.Parameter]:
    """Return the parameter that takes each of the node's inputs."""
    parameters = _signature(OPERATORS[node.operator]).parameters.values()
    positional = [each for each in parameters if each.kind < each.KEYWORD_ONLY]
    return [positional[min(at, len(positional) - 1)] for at in range(len(node.inputs))]


def takes_tensors(node: Node) -> list[bool]:
    return [_allows(parameter, Tensor) for parameter in input_parameters(node)]


def as_weight(tensor: Tensor) -> Tensor:
    """Return a parameter or, for a mask that is infinite on purpose, a tensor for a buffer."""
    if tensor.numel() > LARGEST_CONSTANT:
        raise NotImplementedError(f"it has a constant of more than {LARGEST_CONSTANT:,} values")
    tensor = tensor.contiguous()
    return tensor if tensor.isinf().any() else nn.Parameter(tensor, requires_grad=False)


class Step(nn.Module):
    """One node, which owns its constants: tensors as weights, the rest as plain numbers.

    With ``on_sizes`` it runs on the host, as its operator's twin.
    """

    def __init__(
        self, node: Node, opset: int, constants: Mapping[str, Tensor], on_sizes: bool = False
    ) -> None:
        super().__init__()
        self.node, self.on_sizes = node, on_sizes
        self._bind(opset)
        self.takes_tensor = takes_tensors(node)
        self.takes_number = [
            tensor and _allows(parameter, float)
            for tensor, parameter in zip(self.takes_tensor, input_parameters(node), strict=True)
        ]
        self.plain: dict[int, np.ndarray] = {}
        # An operator needs one tensor to work on, so of constants alone the first stays one.
        all_constant = all(name in constants for name in node.inputs if name)
        for at, name in enumerate(node.inputs):
            if (value := constants.get(name)) is None:
                continue
            if value.is_floating_point() and value.isnan().any() and not all_constant:
                raise NotImplementedError(f"the weight {name} holds NaN")
            # Clip's limits are single numbers, though some files give them an axis.
            single = value.ndim == 0 or (node.operator == "Clip" and value.shape == (1,))
            is_number = self.takes_number[at] and single and (at > 0 or not all_constant)
            if on_sizes or is_number or not self.takes_tensor[at]:
                array = value.numpy()
                self.plain[at] = array.reshape(()) if is_number else array
            else:
                self._keep(f"input{at}", value)

    def _bind(self, opset: int) -> None:
        """Check the node against the signature, and work out the arguments that never change."""
        signature = _signature(OPERATORS[self.node.operator])
        known = {"opset": opset, "outputs": len(self.node.outputs)}
        self.context = {key: known[key] for key in known if key in signature.parameters}
        self.asked = [key for key in ("device", "input_type") if key in signature.parameters]
        self.attributes = dict(self.node.attributes)
        try:
            given = self.attributes | self.context | dict.fromkeys(self.asked)
            signature.bind(*self.node.inputs, **given)
        except TypeError as error:
            raise NotImplementedError(f"its form is not supported ({error})") from None
        self.weight_attributes = []
        for key, value in self.node.attributes.items():
            parameter = signature.parameters[key]
            if get_origin(parameter.annotation) is Literal:
                expect(key, value, *get_args(parameter.annotation))
            elif _allows(parameter, Tensor):
                self.weight_attributes.append(key)
                values = np.asarray(self.attributes.pop(key), np.float32)
                self._keep(key, as_weight(tensor_of(values)))
        self.defaults = {
            at: parameter.default
            for at, parameter in enumerate(input_parameters(self.node))
            if not self.node.inputs[at] and parameter.default is not parameter.empty
        }

    def _keep(self, name: str, value: Tensor) -> None:
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, value)

    def constant(self, at: int) -> Value:
        return self.plain[at] if at in self.plain else getattr(self, f"input{at}", None)

    def forward(self, operands: Sequence[Value], device: torch.device) -> Sequence[Value]:
        """Take a value for each of the node's inputs, and return one for each output."""
        values = [self.constant(at) if each is None else each for at, each in enumerate(operands)]
        results = self._on_host(values) if self.on_sizes else self._on_device(values, device)
        for at, name in enumerate(self.node.outputs):
            if name and (at >= len(results) or results[at] is None):
                raise NotImplementedError(f"its output number {at + 1} is not supported")
        return results

    def _on_host(self, values: list[Any]) -> Sequence[Value]:
        twin = sizes.TWINS[self.node.operator]
        result = twin(*values, **self.attributes, **self.context)
        return list(map(sizes.as_sizes, result if isinstance(result, list) else [result]))

    def _on_device(self, values: list[Any], device: torch.device) -> Sequence[Value]:
        keywords = self.attributes | self.context
        keywords |= {key: getattr(self, key) for key in self.weight_attributes}
        if "device" in self.asked:
            keywords["device"] = device
        if "input_type" in self.asked:
            first = values[0]
            keywords["input_type"] = (
                first.dtype if isinstance(first, Tensor) else sizes.type_of(first)
            )
        # Beside a tensor, a single number need not become one.
        has_tensor = any(isinstance(each, Tensor) for each in values)
        arguments = []
        for at, value in enumerate(values):
            if value is None:
                value = self.defaults.get(at)
            elif not self.takes_tensor[at]:
                value = value.tolist()
            elif not isinstance(value, Tensor):
                as_number = self.takes_number[at] and value.ndim == 0 and (has_tensor or at > 0)
                value = value.item() if as_number else sizes.on_device(value, device)
            arguments.append(value)
        result = OPERATORS[self.node.operator](*arguments, **keywords)
        return result if isinstance(result, tuple | list) else [result]
