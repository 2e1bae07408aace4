"""Turn a model into the nodes that the estimates work on."""

from collections.abc import Container
from functools import cache
from typing import Any

import torch
from torch import nn

from margrave.core.errors import InputError
from margrave.estimates.nodes import Linear, Node, gain
from margrave.estimates.recording import PROBE_BATCH, Call, Mark, own_mark, record
from margrave.estimates.rules import RULES
from margrave.graph.nodes import upstream
from margrave.graph.refusals import listing
from margrave.graph.signals import Refusal
from margrave.graph.table import OPERATORS

_SIDE_OF_SORTED_PAIR = {"maximum": 0, "max": 0, "minimum": 1, "min": 1}


def needed_calls(
    model: nn.Module, input_shape: tuple[int, ...], mark: Mark = own_mark
) -> tuple[Call, list[Call], list[tuple[str, str]]]:
    """Return the input, the calls that lead from it to the logits, and what could not be kept."""
    (source, *calls), output, problems = record(model, input_shape, mark)
    if output.name == "log_softmax" and output.argument(1, "dim") in (1, -1, None):
        output = output.operands[0]  # It shifts all logits alike, so no margin changes.
    needed = upstream(output, lambda call: call.operands)
    return source, [call for call in calls if call in needed], problems


def family_of(call: Call, rules: Container[str]) -> str:
    """Return the call's family, or refuse a call that ``rules`` cannot repeat on other batches."""
    facts = OPERATORS.get(call.name)
    if facts is None or facts.family not in rules:
        raise Refusal(
            "has a bound, but no estimate" if facts else "has no known limit on its slope"
        )
    if call.shape[:1] != (PROBE_BATCH,):
        raise Refusal("does not keep the examples apart along the first axis")
    return facts.family


def problem(call: Call, reason: Refusal) -> tuple[str, str]:
    return call.place, f"{call.name} {str(reason).removeprefix(call.name).lstrip()}"


def network_of(model: nn.Module, input_shape: tuple[int, ...], scale: Any = None) -> list[Node]:
    """Return the nodes in order, from a change measured in units of ``scale`` to the logits."""
    source, calls, problems = needed_calls(model, input_shape)
    nodes = {source: _input(input_shape, scale)}
    sorted_pairs: dict[frozenset[Node], Node] = {}
    for call in calls:
        inputs = tuple(nodes[operand] for operand in call.operands)
        try:
            nodes[call] = _node(call, inputs, sorted_pairs)
        except Refusal as reason:
            problems.append(problem(call, reason))
            nodes[call] = gain((), call.shape[1:])
    if problems:
        raise InputError(
            "Cannot estimate this model's Lipschitz constant, which the objective needs.\n"
            f"{listing(problems)}\n"
            "Replace these operations, or train with an adversary and no margin or CRM term."
        )
    return list(upstream(nodes[[source, *calls][-1]], lambda node: node.inputs))


def _input(shape: tuple[int, ...], scale: Any) -> Node:
    node = gain((), shape)
    if scale is None:
        return node
    placed = cache(torch.as_tensor(scale, dtype=torch.float64).to)  # One upload serves every step.
    return Linear((node,), shape, lambda _, x: x * placed(x.device, x.dtype))


def _node(call: Call, inputs: tuple[Node, ...], sorted_pairs: dict[frozenset[Node], Node]) -> Node:
    family = family_of(call, RULES)
    if call.name not in _SIDE_OF_SORTED_PAIR or len(inputs) == 1:
        return RULES[family](call, inputs)
    # The maximum and the minimum of the same two values are one 1-Lipschitz map, not two.
    key, shape = frozenset(inputs), call.shape[1:]
    if key not in sorted_pairs:
        both = Linear(
            inputs, (2, *shape), lambda _, *x: torch.stack(torch.broadcast_tensors(*x), 1)
        )
        sorted_pairs[key] = gain((both,), both.shape)
    side = _SIDE_OF_SORTED_PAIR[call.name]
    return Linear((sorted_pairs[key],), shape, lambda _, changes: changes[:, side])
