"""The part of a convolutional graph that one tile of a feature map depends on.

A backward pass from a neuron touches only its receptive field. Cutting that field out as a small
graph of its own makes passes from early layers tens of times cheaper.
"""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.graph.convolutions import Convolution
from margrave.graph.frozen import Graph, Node
from margrave.graph.maps import Dense, Gather, LinearMap, Scale
from margrave.graph.operators import Add, Affine, Curve, Kink, Operator, Pool
from margrave.proofs.crown.relaxed import RelaxedNetwork

TILES_A_SIDE = 8
DENSE_FROM = 0.12


@dataclass(frozen=True, eq=False)
class Sparse(LinearMap):
    """A map stored as its transpose, in compressed rows."""

    transposed: Tensor

    @property
    def sizes(self) -> tuple[int, int]:
        return self.transposed.shape[0], self.transposed.shape[1]

    @property
    def terms(self) -> int:
        return max(self.sizes)

    @property
    def cost(self) -> float:
        return super().cost + 12.0 * self.transposed.values().numel()

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs @ self.transposed.to_dense()

    def adjoint(self, outputs: Tensor) -> Tensor:
        return (self.transposed @ outputs.T.contiguous()).T.contiguous()


@dataclass(frozen=True)
class ReceptiveField:
    """``graph`` ends in the ``neurons``. Each node holds some ``entries`` of its ``origin``."""

    neurons: Tensor
    graph: Graph
    origins: tuple[int, ...]
    entries: tuple[Tensor, ...]

    def of(self, network: RelaxedNetwork) -> RelaxedNetwork:
        """Restrict a relaxed network. Its bounds on whole nodes hold for their parts too."""
        relaxations = {}
        for index, node in enumerate(self.graph.nodes):
            if isinstance(node.op, Kink | Curve | Pool):
                whole, kept = network.relaxations[self.origins[index]], self.entries[node.inputs[0]]
                parts = (each[:, kept] for each in (whole.centre, whole.low, whole.high))
                relaxations[index] = type(whole)(node.op, *parts)
        return RelaxedNetwork(
            self.graph,
            [network.gains[origin] for origin in self.origins],
            network.domain.part(self.entries[0]),
            [network.reach[origin] for origin in self.origins],
            [network.slack[origin] for origin in self.origins],
            relaxations,
            {},
        )


def row_cost(graph: Graph, target: int) -> float:
    """Return the time of one backward pass, in operations of a large matrix product."""
    nodes = graph.nodes[: target + 1]
    return sum(n.op.map.cost if isinstance(n.op, Affine) else 300.0 * n.size for n in nodes)


class ReceptiveFields:
    """Cuts receptive fields from one graph, until they hold ``capacity`` coefficients."""

    def __init__(self, graph: Graph, capacity: float = 4e7) -> None:
        self.graph, self.capacity = graph, capacity
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}

    def covering(self, target: int) -> list[ReceptiveField]:
        """Return fields that cover the target's neurons once each, or none if they cost more."""
        nodes = self.graph.nodes[1 : target + 1]
        layers = [n.op.map for n in nodes if isinstance(n.op, Affine)]
        planes = [layer.result for layer in layers if isinstance(layer, Convolution)]
        if not planes or not all(_is_local(node.op) for node in nodes):
            return []
        # A tile of a volume takes its whole depth.
        (height, width), size = planes[-1][-2:], nodes[-1].size
        places = torch.arange(size)
        down, across = places // width % height, places % width
        tiles = down * TILES_A_SIDE // height * TILES_A_SIDE + across * TILES_A_SIDE // width
        numbers = tiles.unique()
        stored = sum(layer.sizes[1] * _fan_in(layer) for layer in layers)
        if len(numbers) < 4 or stored > self.capacity / 2:
            return []
        central = self._needs(target, places[tiles == tiles[height // 2 * width + width // 2]])
        held = len(numbers) * sum(
            len(kept) * _fan_in(op.map)
            for index, kept in central.items()
            if isinstance(op := self.graph.nodes[index].op, Affine)
        )
        if held > self.capacity:
            return []
        self.capacity -= held
        return [self._cut(self._needs(target, places[tiles == number])) for number in numbers]

    def _reads(self, index: int, kept: Tensor) -> Tensor:
        """Return the inputs that each kept output reads. The input's size stands for none."""
        op = self.graph.nodes[index].op
        if isinstance(op, Affine):
            if index not in self._rows:
                self._rows[index] = _rows(op.map)
            return self._rows[index][0][kept]
        return op.windows[kept] if isinstance(op, Pool) else kept

    def _needs(self, target: int, neurons: Tensor) -> dict[int, Tensor]:
        nodes = self.graph.nodes
        masks = {target: torch.zeros(nodes[target].size + 1, dtype=torch.bool)}
        masks[target][neurons] = True
        needs = {}
        while masks:
            index = max(masks)
            mask = masks.pop(index)[:-1]
            mask[0] |= not mask.any()
            needs[index] = mask.nonzero()[:, 0]
            for source in nodes[index].inputs:
                blank = torch.zeros(nodes[source].size + 1, dtype=torch.bool)
                masks.setdefault(source, blank)[self._reads(index, needs[index])] = True
        return dict(sorted(needs.items()))

    def _cut(self, needs: dict[int, Tensor]) -> ReceptiveField:
        nodes: list[Node] = []
        homes: dict[int, int] = {}
        origins, entries = [], []

        def add(op: Operator, inputs: list[int], origin: int, kept: Tensor) -> int:
            nodes.append(Node(op, tuple(inputs), len(kept), ""))
            origins.append(origin)
            entries.append(kept)
            return len(nodes) - 1

        for index, kept in needs.items():
            op, inputs = self.graph.nodes[index].op, []
            for source in self.graph.nodes[index].inputs:
                size = len(needs[source])
                places = torch.searchsorted(needs[source], self._reads(index, kept))
                inputs.append(homes[source])
                if isinstance(op, Affine):
                    op = Affine(_matrix(places, self._rows[index][1][kept], size))
                elif isinstance(op, Pool):
                    op = Pool(places, size)
                elif size > len(kept):
                    inputs[-1] = add(Affine(Gather(places, size)), inputs[-1:], source, kept)
            if isinstance(op, Kink) and op.slope.ndim:
                op = Kink(op.slope[kept])
            homes[index] = add(op, inputs, index, kept)
        graph = Graph(tuple(nodes), (nodes[0].size,), (nodes[-1].size,))
        return ReceptiveField(entries[-1], graph, tuple(origins), tuple(entries))


def _is_local(op: Operator) -> bool:
    if isinstance(op, Affine):
        plain = isinstance(op.map, Convolution) and not op.map.transposed and not any(op.map.wrap)
        return plain or isinstance(op.map, Gather | Scale)
    return isinstance(op, Add | Kink | Curve) or (isinstance(op, Pool) and op.power is None)


def _fan_in(layer: LinearMap) -> int:
    return math.prod(layer.weight.shape[1:]) if isinstance(layer, Convolution) else 1


def _rows(layer: LinearMap) -> tuple[Tensor, Tensor]:
    """Return the inputs and the coefficients of each output, both ``(outputs, fan-in)``."""
    n, m = layer.sizes
    if isinstance(layer, Gather):
        return layer.index[:, None], torch.ones(m, 1)
    if isinstance(layer, Scale):
        return torch.arange(n)[:, None], layer.factor.expand(n)[:, None]
    assert isinstance(layer, Convolution)
    # Counting down from n makes the zeros of the padding come out as the index n.
    labels = (n - torch.arange(n)).double().view(layer.count, -1, *layer.size)
    patches = F.pad(labels, [side for side in reversed(layer.padding) for _ in range(2)])
    for axis, step in enumerate(layer.dilation):
        patches = patches.unfold(2 + axis, layer.spans[axis], layer.stride[axis])[..., ::step]
    # (image, channel, pixel, tap) becomes (image, group, 1, pixel, the group's channels and taps).
    patches = patches.reshape(
        layer.count, layer.groups, -1, math.prod(layer.result), math.prod(layer.weight.shape[2:])
    )
    reads = (n - patches.long()).transpose(2, 3).flatten(3).unsqueeze(2)
    weights = layer.weight.view(layer.groups, -1, 1, _fan_in(layer))
    reads, weights = torch.broadcast_tensors(reads, weights)
    return reads.reshape(m, -1), weights.reshape(m, -1)


def _matrix(places: Tensor, coefficients: Tensor, size: int) -> LinearMap:
    """Each row of ``places`` lists an output's inputs, each once. ``size`` stands for none."""
    (outputs, fan_in), coefficients = places.shape, coefficients.double()
    if fan_in >= DENSE_FROM * size:
        matrix = torch.zeros(outputs, size + 1, dtype=torch.float64)
        return Dense(matrix.scatter_(1, places, coefficients)[None, :, :size].contiguous())
    # Sorting the terms by their input is several times faster than compressing a dense matrix.
    inputs, order = places.masked_fill(coefficients == 0, size).flatten().int().sort(stable=True)
    starts = torch.searchsorted(inputs, torch.arange(size + 1))
    order = order[: starts[-1]]
    compressed = starts, order // fan_in, coefficients.flatten()[order]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch announces that the format is in beta.
        return Sparse(torch.sparse_csr_tensor(*compressed, (size, outputs), check_invariants=True))
