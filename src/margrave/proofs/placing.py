"""Copies on the model's device, for searching. Nothing that is computed on one is a proof."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from margrave.graph.frozen import Graph
from margrave.proofs.crown.relaxed import RelaxedNetwork

Value = TypeVar("Value")

CPU = torch.device("cpu")

# A graph's weights are uploaded once, and leave the device with the graph.
_graphs: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


def moved(value: Value, device: torch.device) -> Value:
    """Copy the tensors in a tree of dataclasses, lists, tuples and dicts to ``device``."""
    given: Any = value
    if isinstance(given, Tensor):
        given = given.to(device)
    elif isinstance(given, list | tuple):
        given = type(given)(moved(each, device) for each in given)
    elif isinstance(given, dict):
        given = {key: moved(each, device) for key, each in given.items()}
    elif is_dataclass(given) and not isinstance(given, type):
        parts = {field.name: getattr(given, field.name) for field in fields(given) if field.init}
        given = replace(given, **moved(parts, device))
    return given


def for_searching(network: RelaxedNetwork, device: torch.device) -> RelaxedNetwork:
    """Return ``network`` in float32 on ``device``."""
    rough = network.take(slice(None), torch.float32)
    if device.type == "cpu":
        return rough
    graph = _graphs.get(network.graph)
    if graph is None:
        graph = _graphs[network.graph] = moved(network.graph, device)
    relaxations = {i: replace(r, op=graph.nodes[i].op) for i, r in rough.relaxations.items()}
    parts = {name: getattr(rough, name) for name in ("domain", "reach", "slack", "ranges")}
    return replace(rough, graph=graph, **moved({**parts, "relaxations": relaxations}, device))
