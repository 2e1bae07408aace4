"""Operations that copy entries and compute nothing. They are run on the labels."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from margrave.graph.rules.calls import Call, rule
from margrave.graph.signals import Refusal, Signal

# The arguments that hold data, for operations that have several.
JOINS = {
    **dict.fromkeys(("cat", "concat", "concatenate", "stack", "hstack"), ("tensors",)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "copy"), ("self", "src")),
    **dict.fromkeys(("pad", "constant_pad_nd", "masked_fill", "fill"), ("self", "value")),
    "where": ("self", "other"),
    "index_put": ("self", "values"),
}


@rule("reshape", "permutation", "selection", "broadcast", "concatenation", "pad", "overwrite")
def move(call: Call) -> Any:
    if call.name.endswith("_as"):
        return _like_another(call)
    if "dtype" in call.arguments:
        raise Refusal("reads the bits of a value as another type")
    if call.name == "where" and "self" not in call.arguments:
        raise Refusal("lists positions that are computed from the input, so it can jump")
    if call.get("accumulate"):
        raise Refusal("adds into indexed places; write it as a sum")
    data = JOINS.get(call.name, tuple(call.arguments)[:1])
    settings = [value for key, value in call.arguments.items() if key not in data]
    if any(isinstance(each, Signal) for each in tree_leaves(settings)):
        raise Refusal("uses a mask or index that is computed from the input, so it can jump")

    def labelled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [labelled(each) for each in value]
        if value is None:
            return None
        # Labels are whole numbers below 2^53, and not every operation takes integers.
        labels = call.graph.label(value).contiguous().double()
        return labels if isinstance(value, Signal | Tensor) else float(labels)

    arguments = tree_map_only(Tensor, Tensor.cpu, call.arguments)
    moved = call.target(**{**arguments, **{key: labelled(call[key]) for key in data}})
    if call.name == "index_put" and _writes_twice(arguments["indices"], moved.shape):
        raise Refusal("writes to one place twice, in an order that PyTorch leaves open")
    return tree_map_only(Tensor, lambda labels: Signal(labels.long()), moved)


def _writes_twice(indices: list[Tensor | None], shape: torch.Size) -> bool:
    places = torch.ops.aten.index(torch.arange(shape.numel()).view(shape), indices)
    return len(places.unique()) < places.numel()


def _like_another(call: Call) -> Any:
    source = call["self"]
    if not isinstance(source, Signal):
        return call.on(source, other=source.new_empty(call["other"].shape))
    return Signal(call.on(source.labels, other=torch.empty(call["other"].shape)))


@rule("identity")
def unchanged(call: Call) -> Any:
    """The capture checks every result's type, so a cast that gets here loses nothing."""
    source = call["self"]
    return source if isinstance(source, Signal) else source.to(call.device, call.dtype)


@rule("dropout")
def dropout(call: Call) -> Any:
    if call.get("train", True) and call["p"] > 0:
        raise Refusal("drops entries at random in evaluation mode; pass training=self.training")
    return (call.signal, None) if call.name == "native_dropout" else call.signal


@rule("shape")
def from_shape(call: Call) -> Any:
    result = call.on(torch.zeros(call.signal.shape, dtype=call.dtype, device=call.device))
    return result.zero_() if "empty" in call.name else result
