"""A copy of a model as plain operators on stored weights, with nothing of margrave in it."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from margrave.core.errors import InputError, UnboundedError
from margrave.graph import fourier
from margrave.graph.nodes import ancestors
from margrave.graph.tracing import result_of, stored_values, trace

FOURIER_KINDS = {
    torch.ops.margrave.fourier_reflect.default: "reflect",
    torch.ops.margrave.fourier_multiply.default: "multiply",
}


class FrozenFourier(nn.Module):
    """A Fourier layer as the one operator that proofs know. Each format has its own subclass."""

    weight: Tensor

    def __init__(self, kind: str, weight: Tensor, window: fourier.Window) -> None:
        super().__init__()
        self.kind, self.window = kind, window
        self.register_buffer("weight", weight)

    def forward(self, images: Tensor) -> Tensor:
        return getattr(fourier, f"frozen_{self.kind}")(images, self.weight, self.window.offset)


def replace_fourier_layers(plain: nn.Module, form: type[FrozenFourier]) -> None:
    for name, layer in list(plain.named_children()):
        if isinstance(layer, FrozenFourier):
            plain.add_module(name, form(layer.kind, layer.weight, layer.window).eval())


def frozen(model: nn.Module, examples: Tensor) -> nn.Module:
    """Trace ``model``, and compute once whatever does not depend on its input.

    That turns every orthogonalizer and parametrisation into the weight that it gives.
    """
    try:
        program = trace(model, examples)
    except UnboundedError as error:
        cause = str(error.__cause__ or "a tensor is handed to NumPy").strip().partition("\n")[0]
        raise InputError(
            f"Cannot export this model: its forward pass cannot be traced ({cause[:200]})."
        ) from error
    root, graph = nn.Module(), fx.Graph()
    constants = stored_values(program)
    copies: dict[fx.Node, Any] = {}

    def operand(node: fx.Node) -> Any:
        if node not in copies:
            value = constants[node]
            if isinstance(value, Tensor):
                root.register_buffer(f"weight{len(copies)}", _checked(value, node))
                value = graph.get_attr(f"weight{len(copies)}")
            copies[node] = value
        return copies[node]

    result = result_of(program)
    for node in ancestors(result):
        if node in constants:
            continue
        if node.op == "placeholder":
            copies[node] = graph.placeholder("inputs")
        elif all(each in constants for each in node.all_input_nodes):
            arguments, options = fx.map_arg((node.args, node.kwargs), constants.__getitem__)  # type: ignore[misc]
            constants[node] = node.target(*arguments, **options)  # type: ignore[operator]
        elif node.target in FOURIER_KINDS:
            images, weight, padding = node.args
            assert isinstance(images, fx.Node) and isinstance(weight, fx.Node)
            window = fourier.centred(images.meta["val"], padding)  # type: ignore[arg-type]
            kind = FOURIER_KINDS[node.target]
            root.add_module(
                node.name, FrozenFourier(kind, _checked(constants[weight], node), window)
            )
            copies[node] = graph.call_module(node.name, (operand(images),))
        elif getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            source, axes = node.all_input_nodes[0], _squeezed_axes(node)
            squeeze = torch.ops.aten.squeeze.dims
            copies[node] = (
                graph.call_function(squeeze, (operand(source), axes)) if axes else operand(source)
            )
        else:
            copies[node] = graph.node_copy(node, operand)
            copies[node].meta = {}
    graph.output(operand(result))
    return fx.GraphModule(root, graph).eval()


def _squeezed_axes(node: fx.Node) -> list[int]:
    """List the axes that go at every batch size, so that a batch of one keeps its own."""
    sides = node.all_input_nodes[0].meta["val"].shape
    named: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(sides)))
    axes = [named] if isinstance(named, int) else named
    return [axis for axis in axes if sides and isinstance(sides[axis], int) and sides[axis] == 1]


def _checked(weight: Tensor, node: fx.Node) -> Tensor:
    if weight.isnan().any():
        *_, (place, _) = (node.meta.get("nn_module_stack") or {"": (node.name, "")}).values()
        raise InputError(f"Cannot export this model: the weight that {place} computes holds NaN.")
    return weight.detach().clone()
