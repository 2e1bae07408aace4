"""Follow each entry of each tensor that depends on the input, while building the graph.

A signal holds a label in place of every entry: which entry of which node, for which of the two
traced examples. An operation that only moves data is simply run on the labels, so any layout is
understood, and a mix of examples shows. Entry e of the graph has the labels 2e + 1 and 2e + 2;
0 is a zero, and negative labels are constants.
"""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.graph.frozen import Node
from margrave.graph.maps import Gather
from margrave.graph.operators import Affine, Concat, Input, MaxMin, Operator
from margrave.graph.rounding import length

EXAMPLES = 2


class Refusal(Exception):
    """An operation cannot be bounded. The message gives the reason and a way forward."""


class Mixing(Refusal):
    def __init__(self) -> None:
        super().__init__("mixes the examples of a batch; treat each example alone")


@dataclass(frozen=True, eq=False)
class Signal:
    labels: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.labels.shape

    @property
    def ndim(self) -> int:
        return self.labels.ndim


NOT_FINITE = "uses a weight or constant that is NaN or infinite"


def constant(values: Tensor | float, *, minus_infinity: bool = False) -> Tensor:
    """Copy a weight to the CPU, unless it is not a finite real number or an allowed -inf."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=None if isinstance(values, complex) else torch.float64)
    if values.is_complex():
        raise Refusal("computes with complex numbers; keep real and imaginary parts apart")
    if not (values < math.inf if minus_infinity else values.isfinite()).all():
        raise Refusal(NOT_FINITE)
    kind = values.dtype if values.is_floating_point() else torch.float64
    return values.detach().to("cpu", kind, copy=True, memory_format=torch.contiguous_format)


def owners(labels: Tensor, core: int = 0) -> Tensor:
    """Tell, for each block of the last ``core`` axes, whether it is of the second example."""
    rows = labels.reshape(*labels.shape[: labels.ndim - core], -1)
    odd = (rows & 1).bool()
    first, second = ((rows > 0) & odd).any(-1), ((rows > 0) & ~odd).any(-1)
    if (first ^ second).all() and first.any():
        return second
    # Blocks of constants belong to the example that their place on the batch axis says.
    for axis, size in enumerate(first.shape):
        if size == EXAMPLES and not (second.select(axis, 0).any() or first.select(axis, 1).any()):
            second = torch.zeros_like(first)
            second.select(axis, 1).fill_(True)
            return second
    raise Mixing


def for_one_example(values: Tensor, second: Tensor) -> Tensor:
    """Return the entries of a broadcast constant that meet one example."""
    spread = values.expand(second.shape)
    if not torch.equal(spread[~second], spread[second]):
        raise Mixing
    return spread[second]


class Builder:
    """Collects the nodes of a graph. ``name`` is the module whose operations are being added."""

    def __init__(self, input_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.name = ""
        self.nodes = [Node(Input(), (), math.prod(input_shape), "input")]
        self._starts = [0]
        self._constants = torch.zeros(1, dtype=torch.float64)
        self._gathered: dict[bytes, int] = {}
        self._sorted: dict[int, int] = {}

    def add(self, op: Operator, *inputs: int, size: int | None = None) -> int:
        if size is None:
            size = op.map.sizes[1] if isinstance(op, Affine) else self.nodes[inputs[0]].size
        if not size:
            raise Refusal("has an empty result")
        self._starts.append(self._starts[-1] + self.nodes[-1].size)
        self.nodes.append(Node(op, inputs, size, self.name))
        return len(self.nodes) - 1

    def label(self, value: Signal | Tensor | float) -> Tensor:
        """Return the labels of a signal, or new ones for a constant. Only a maximum reads -inf."""
        if isinstance(value, Signal):
            return value.labels
        values = constant(value, minus_infinity=True).double()
        labels = -torch.arange(values.numel()).view(values.shape) - len(self._constants)
        self._constants = torch.cat([self._constants, values.flatten()])
        return labels * (values != 0)

    def is_minus_infinity(self, labels: Tensor) -> Tensor:
        return self._constants[-labels.clamp(max=0)].isinf()

    def read(self, labels: Tensor, second: Tensor) -> int:
        """Return a node that holds one example's blocks of ``labels``, in order."""
        ours, theirs = labels[~second].flatten(), labels[second].flatten()
        if ours.shape != theirs.shape:
            raise Mixing
        live = ours > 0
        values, others = (self._constants[-each.clamp(max=0)] for each in (ours, theirs))
        paired = torch.where(live, (theirs == ours + 1) & (ours & 1).bool(), theirs <= 0)
        if not (paired.all() and torch.equal(values, others)):
            raise Mixing
        if values.isinf().any():
            raise Refusal(NOT_FINITE)
        key = hashlib.sha256(ours.numpy().data).digest()
        if key not in self._gathered:
            self._gathered[key] = self._gather((ours[live] - 1) // 2, live, values)
        return self._gathered[key]

    def write(self, node: int, second: Tensor, core: tuple[int, ...] = ()) -> Signal:
        """Lay a node's entries out as blocks of shape ``core``, where its input's lay."""
        ours = 2 * (self._starts[node] + torch.arange(self.nodes[node].size)) + 1
        labels = torch.empty(*second.shape, *core, dtype=torch.long)
        labels[~second], labels[second] = ours.view(-1, *core), ours.view(-1, *core) + 1
        return Signal(labels)

    def batch_first(self, node: int, shape: tuple[int, ...]) -> Signal:
        return self.write(node, torch.tensor([False, True]), shape)

    def apply(
        self, op: Operator, labels: Tensor, second: Tensor, core: tuple[int, ...] = ()
    ) -> Signal:
        """Run ``op`` on one example's blocks of ``labels``. Each gives one of shape ``core``."""
        return self.write(self.add(op, self.read(labels, second)), second, core)

    def each_entry(self, signal: Signal, op: Operator) -> Signal:
        return self.apply(op, signal.labels, owners(signal.labels))

    def max_and_min(self, left: Tensor, right: Tensor) -> tuple[Signal, Signal]:
        """Return both from one node, however often and in whichever order they are asked for."""
        left, right = sorted(torch.broadcast_tensors(left, right), key=lambda each: int(each.sum()))
        both = torch.stack([left, right])
        second = owners(both.movedim(0, -1), 1).expand(both.shape)
        source = self.read(both, second)
        if source not in self._sorted:
            self._sorted[source] = self.add(MaxMin(), source)
        larger, smaller = self.write(self._sorted[source], second).labels
        return Signal(larger), Signal(smaller)

    def _gather(self, entries: Tensor, live: Tensor, values: Tensor) -> int:
        """Add the nodes that put ``entries`` at the ``live`` places, and ``values`` elsewhere."""
        homes = torch.bucketize(entries, torch.tensor(self._starts), right=True) - 1
        sources = homes.unique_consecutive().tolist()
        places, parts, size = torch.empty_like(entries), [], 0
        for source in dict.fromkeys(sources):
            chosen = homes == source
            index = entries[chosen] - self._starts[source]
            parts.append(self._picked(source, index))
            places[chosen] = size + torch.arange(len(index))
            size += len(index)
        if not parts:
            parts, size = [0], self.nodes[0].size
        joined = self.add(Concat(), *parts, size=size) if len(parts) > 1 else parts[0]
        index = torch.full(live.shape, size).masked_scatter(live, places)
        if not values.any():
            return self._picked(joined, index)
        return self.add(Affine(Gather(index, size), values, length(values)), joined)

    def _picked(self, source: int, index: Tensor) -> int:
        size = self.nodes[source].size
        if torch.equal(index, torch.arange(size)):
            return source
        return self.add(Affine(Gather(index, size)), source)
