"""A model as a list of operators that own their weights."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property

from torch import Tensor

from margrave.core.tensors import raw_bytes
from margrave.graph.maps import Scale
from margrave.graph.nodes import upstream
from margrave.graph.operators import Affine, Operator


@dataclass(frozen=True, eq=False)
class Node:
    """An operator, the earlier nodes that it reads, its output's length and its module's name.

    A node that merges affine operators keeps them as ``steps``, since any of them can overflow.
    """

    op: Operator
    inputs: tuple[int, ...]
    size: int
    name: str
    steps: tuple[Affine, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """The function that proofs are about. The first node is the input and the last the output.

    A node's value is ``(batch, size)``, and every node leads to the output.
    """

    nodes: tuple[Node, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Run on the CPU in the float type of ``inputs``."""
        for value in self.values(inputs):
            outputs = value
        return outputs.reshape(len(inputs), *self.output_shape)

    def values(self, inputs: Tensor) -> Iterator[Tensor]:
        """Yield the value of each node, keeping only those that are still needed."""
        live = {0: inputs.reshape(len(inputs), -1)}
        yield live[0]
        for index, node in enumerate(self.nodes[1:], 1):
            live[index] = node.op(*(live[source] for source in node.inputs))
            for source in set(node.inputs):
                if self.readers[source][-1] == index:
                    del live[source]
            yield live[index]

    @property
    def last(self) -> int:
        return len(self.nodes) - 1

    @cached_property
    def readers(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in node.inputs:
                readers[source].append(index)
        return readers

    @cached_property
    def cut_nodes(self) -> frozenset[int]:
        """The nodes through which every path from the input to the output passes."""
        found, furthest = set(), 0
        for index, readers in enumerate(self.readers):
            if furthest <= index:
                found.add(index)
            furthest = max([furthest, *readers])
        return frozenset(found)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 hash of the operators, their wiring and their weights."""
        return fingerprint((self.input_shape, *((node.op, node.inputs) for node in self.nodes)))

    def in_units(self, units: Tensor) -> "Graph":
        """Return the graph that takes ``inputs / units``, whose rounding it counts as its own."""
        size = self.nodes[0].size
        scale = Affine(Scale(units.double().expand(self.input_shape).flatten(), size), drift=2)
        rest = (replace(n, inputs=tuple(i + 1 for i in n.inputs)) for n in self.nodes[1:])
        return replace(self, nodes=(self.nodes[0], Node(scale, (0,), size, "scale"), *rest))


def pruned(nodes: Sequence[Node], output: int) -> tuple[Node, ...]:
    """Keep the input and the nodes that lead to ``output``, numbered anew."""
    needed = {0, *upstream(output, lambda index: nodes[index].inputs)}
    places = {old: new for new, old in enumerate(sorted(needed))}
    return tuple(
        replace(nodes[old], inputs=tuple(places[source] for source in nodes[old].inputs))
        for old in places
    )


def fingerprint(value: object) -> str:
    """Hash operators, maps, tensors and tuples of them by their content."""
    hashed = hashlib.sha256()
    for part in _parts(value):
        hashed.update(part)
    return hashed.hexdigest()


def _parts(value: object) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield raw_bytes(value)
    elif isinstance(value, tuple):
        for each in value:
            yield from _parts(each)
    elif is_dataclass(value) or isinstance(value, Operator):
        yield type(value).__name__.encode()
        for field in fields(value) if is_dataclass(value) else ():
            # Fields that follow from the others are marked, and left out.
            if field.compare:
                yield from _parts(getattr(value, field.name))
    else:
        yield f"{value!r};".encode()
