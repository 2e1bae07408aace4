"""Read the nodes of a traced program, and the calls of a real run."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
ROOT = "model"
FORWARD = "(the model's forward)"


def name_of(node: Any) -> str:
    """Return the operation's name without its overload, or "" if it is no operation."""
    schema = getattr(node.target, "_schema", None) if isinstance(node, fx.Node) else None
    return schema.name.removeprefix("aten::") if schema else ""


def named_arguments(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return an ATen operation's arguments under their schema names, defaults filled in."""
    schema = getattr(target, "_schema", None)
    return {
        each.name: args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
        for place, each in enumerate(schema.arguments if schema else ())
    }


def has_tag(target: Any, tag: torch.Tag) -> bool:
    return tag in getattr(target, "tags", ())


def tensors_in(*values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def upstream(output: T, inputs_of: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """Return the ordered set of ``output`` and all that it needs, each after its inputs."""
    order: dict[T, None] = {}
    stack = [output]  # Recursion would limit the depth of a network.
    while stack:
        waiting = [node for node in inputs_of(stack[-1]) if node not in order]
        if waiting:
            stack.extend(waiting)
        else:
            order[stack.pop()] = None
    return order


def ancestors(result: fx.Node) -> list[fx.Node]:
    """List the nodes that ``result`` needs, and itself, in the program's order."""
    return sorted(upstream(result, lambda node: node.all_input_nodes))


def descendants(source: fx.Node, without: str | None = None) -> set[fx.Node]:
    """Return ``source`` and the nodes that it reaches, except through the operation ``without``."""
    return set(upstream(source, lambda node: [n for n in node.users if name_of(n) != without]))


def place_of(node: fx.Node) -> str:
    """Name the innermost module that ran the operation."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = stack[-1][0] if stack else ""
    return path.removeprefix(ROOT).lstrip(".") or FORWARD


def call_name(function: Any) -> str:
    """Name what a TorchFunctionMode was handed: "relu" for relu_, "T" for .T, "set data"."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "").strip("_")
        return attribute if name == "__get__" else f"set {attribute}"
    return name.split(".")[0].strip("_")


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]
