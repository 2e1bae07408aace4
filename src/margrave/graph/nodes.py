"""Read the nodes of a traced program."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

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


def place_of(node: fx.Node) -> str:
    """Name the innermost module that ran the operation."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = stack[-1][0] if stack else ""
    return path.removeprefix(ROOT).lstrip(".") or FORWARD
