"""Make an ONNX graph trainable, with ``torch.nn`` layers wherever it has their equals.

Those layers are what a new head replaces and what CondLR factorises.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from margrave.models.foreign.onnx.network import Network
from margrave.models.foreign.onnx.nodes import Node
from margrave.models.foreign.onnx.steps import Step, Value

# Every constant of these is a weight. Those of the others may be statistics, masks or scales.
_LEARNED = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "PRelu", "RNN", "GRU", "LSTM"),
    *("LayerNormalization", "GroupNormalization", "InstanceNormalization", "RMSNormalization"),
    *("LinearClassifier", "LinearRegressor"),
}


class LayerStep(Step):
    """A node that applies ``layer`` to its one input."""

    def __init__(self, node: Node, layer: nn.Module) -> None:
        nn.Module.__init__(self)
        self.node, self.layer = replace(node, inputs=node.inputs[:1]), layer

    def forward(self, operands: Sequence[Value], device: torch.device) -> Sequence[Value]:
        return [self.layer(operands[0])]


def with_layers(model: nn.Module) -> nn.Module:
    """Change a model from ``read_onnx`` in place. It computes the same as before."""
    for network in [each for each in model.modules() if isinstance(each, Network)]:
        _convert(network)
    return model.eval()


def _convert(network: Network) -> None:
    steps = {key: step for key, step in network.steps.items() if isinstance(step, Step)}
    uses = Counter([network.output, *(name for s in steps.values() for name in s.node.inputs)])
    reader = {name: key for key, step in steps.items() for name in step.node.inputs}
    for key, step in steps.items():
        node, weight = step.node, step.constant(1)
        layer = None
        if step.constant(0) is None and isinstance(weight, Tensor) and weight.is_floating_point():
            layer = _layer(step, weight)
        if layer is None:
            _unfreeze(step)
            continue
        after = reader.get(node.outputs[0]) if uses[node.outputs[0]] == 1 else None
        # Exporters write a dense layer as MatMul and Add, and a new head must replace both.
        if after and node.operator == "MatMul" and (bias := _bias(steps[after], layer)) is not None:
            layer.bias = nn.Parameter(bias.detach().flatten().clone())
            node = replace(node, outputs=steps[after].node.outputs)
            del network.steps[after]
        network.steps[key] = LayerStep(node, layer)
    network.check_wiring()


def _layer(step: Step, weight: Tensor) -> nn.Module | None:
    node, bias = step.node, step.constant(2)
    given: dict[str, Any] = node.attributes
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    layer: nn.Module
    if node.operator in ("MatMul", "Gemm") and weight.ndim == 2 and is_plain:
        weight = weight if given.get("transB") else weight.T
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    elif node.operator == "Conv" and given.get("auto_pad", "NOTSET") == "NOTSET":
        axes, groups = weight.ndim - 2, given.get("group", 1)
        pads = list(given.get("pads") or [0] * 2 * axes)
        if pads[:axes] != pads[axes:]:
            return None
        kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
        strides, dilations = (tuple(given.get(k) or [1] * axes) for k in ("strides", "dilations"))
        widths = weight.shape[1] * groups, len(weight)
        window = tuple(weight.shape[2:]), strides, tuple(pads[:axes]), dilations
        layer = kind(*widths, *window, groups, device="meta")
    else:
        return None
    if any(node.inputs[2:]) and not (isinstance(bias, Tensor) and _is_row(bias, len(weight))):
        return None
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    kept = nn.Parameter(bias.detach().flatten().clone()) if isinstance(bias, Tensor) else None
    layer.register_parameter("bias", kept)
    return layer


def _bias(step: Step, layer: nn.Module) -> Tensor | None:
    if step.node.operator != "Add" or step.node.attributes:
        return None
    width = len(layer.get_parameter("weight"))
    constants = (step.constant(0), step.constant(1))
    return next((c for c in constants if isinstance(c, Tensor) and _is_row(c, width)), None)


def _is_row(values: Tensor, width: int) -> bool:
    return values.shape in ((width,), (1, width))


def _unfreeze(step: Step) -> None:
    operator = step.node.operator
    for name, values in step.named_parameters():
        # A batch normalisation learns its scale and shift, and keeps its statistics.
        is_affine = operator == "BatchNormalization" and name in ("input1", "input2")
        if values.is_floating_point() and (operator in _LEARNED or is_affine):
            values.requires_grad_()
