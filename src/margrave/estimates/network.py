"""Turn a model into the nodes that the estimates work on."""

from functools import cache
from typing import Any

import torch
from torch import nn

from margrave.core.errors import InputError
from margrave.estimates.nodes import Linear, Node, gain
from margrave.estimates.recording import PROBE_BATCH, Call, record
from margrave.estimates.rules import RULES
from margrave.graph.nodes import upstream
from margrave.graph.refusals import listing
from margrave.graph.signals import Refusal
from margrave.graph.table import OPERATORS

_SIDE_OF_SORTED_PAIR = {"maximum": 0, "max": 0, "minimum": 1, "min": 1}


def network_of(model: nn.Module, input_shape: tuple[int, ...], scale: Any = None) -> list[Node]:
    """Return the nodes in order, from a change measured in units of ``scale`` to the logits."""
    (source, *calls), output, problems = record(model, input_shape)
    if output.name == "log_softmax" and output.argument(1, "dim") in (1, -1, None):
        output = output.operands[0]  # It shifts all logits alike, so no margin changes.
    needed = upstream(output, lambda call: call.operands)
    nodes = {source: _input(input_shape, scale)}
    sorted_pairs: dict[frozenset[Node], Node] = {}
    for call in filter(needed.__contains__, calls):
        inputs = tuple(nodes[operand] for operand in call.operands)
        try:
            nodes[call] = _node(call, inputs, sorted_pairs)
        except Refusal as reason:
            problems.append(
                (call.place, f"{call.name} {str(reason).removeprefix(call.name).lstrip()}")
            )
            nodes[call] = gain((), call.shape[1:])
    if problems:
        raise InputError(
            "Cannot estimate this model's Lipschitz constant, which the objective needs.\n"
            f"{listing(problems)}\n"
            "Replace these operations, or train with an adversary and no margin or CRM term."
        )
    return list(upstream(nodes[output], lambda node: node.inputs))


def _input(shape: tuple[int, ...], scale: Any) -> Node:
    node = gain((), shape)
    if scale is None:
        return node
    placed = cache(torch.as_tensor(scale, dtype=torch.float64).to)  # One upload serves every step.
    return Linear((node,), shape, lambda _, x: x * placed(x.device, x.dtype))


def _node(call: Call, inputs: tuple[Node, ...], sorted_pairs: dict[frozenset[Node], Node]) -> Node:
    facts = OPERATORS.get(call.name)
    if facts is None or facts.family not in RULES:
        raise Refusal(
            "has a bound, but no estimate" if facts else "has no known limit on its slope"
        )
    if call.shape[:1] != (PROBE_BATCH,):
        raise Refusal("does not keep the examples apart along the first axis")
    if call.name not in _SIDE_OF_SORTED_PAIR or len(inputs) == 1:
        return RULES[facts.family](call, inputs)
    # The maximum and the minimum of the same two values are one 1-Lipschitz map, not two.
    key, shape = frozenset(inputs), call.shape[1:]
    if key not in sorted_pairs:
        both = Linear(
            inputs, (2, *shape), lambda _, *x: torch.stack(torch.broadcast_tensors(*x), 1)
        )
        sorted_pairs[key] = gain((both,), both.shape)
    side = _SIDE_OF_SORTED_PAIR[call.name]
    return Linear((sorted_pairs[key],), shape, lambda _, changes: changes[:, side])
