"""The norms of all the linear paths between a network's nonlinear maps, by power iteration.

Write each nonlinear map as c·u + ψ(u), with ψ r-Lipschitz. If A_jk is the linear map from the
output of ψ_j to the input of map k, the constants m of these inputs obey

    m_k = Σ_j ‖A_jk‖ · r_j · m_j

which is LipLT (Fazlyab et al. 2023, arXiv 2310.00116) on any acyclic network. With every c = 0 it
is the naive product.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from margrave.estimates.nodes import Linear, Node, Nonlinear
from margrave.estimates.recording import Weights
from margrave.estimates.subspaces import leading_norms, orthonormal, unit
from margrave.graph.nodes import upstream

Path = tuple[Nonlinear, Nonlinear]
Vectors = dict[Nonlinear, Tensor]


class _Link(NamedTuple):
    """How a nonlinear map reaches a node: keeping all lengths, and without crossing another."""

    isometry: bool
    direct: bool


class Products:
    """The paths of one network and their vectors; all that cross a layer form one batch.

    A path between neighbouring maps has ``directions`` vectors. The many longer ones have one.
    """

    def __init__(self, nodes: list[Node], transformed: bool, directions: int) -> None:
        self.nodes = nodes
        self.transformed = transformed
        behind, ahead = self._behind(), self._ahead()
        self._sources = {
            node: behind[node.inputs[0]] if node.inputs else {}
            for node in nodes
            if isinstance(node, Nonlinear)
        }
        self._ending = {
            k: [(j, k) for j, link in sources.items() if not link.isometry]
            for k, sources in self._sources.items()
        }
        self._widths = {
            (j, k): min(directions, math.prod(j.shape), math.prod(k.inputs[0].shape))
            if self._sources[k][j].direct
            else 1
            for ending in self._ending.values()
            for j, k in ending
        }
        # The paths that run through each node's output, in the order of its batch's rows.
        self._paths = {
            node: [(j, k) for j in behind[node] for k in ahead[node] if (j, k) in self._widths]
            for node in nodes
        }
        self._starting = {j: [p for p in self._paths[j] if p[0] is j] for j in self._sources}
        self._arriving = {n: [p for p in self._paths[n] if p[0] is not n] for n in nodes}
        self._indices: dict[tuple[Node, int, torch.device], tuple[Tensor, bool]] = {}

    def _passed(self, node: Node) -> tuple[Node, ...]:
        """Return the inputs that linear paths cross the node from."""
        cuts = isinstance(node, Nonlinear) and not (self.transformed and node.elementwise)
        return () if cuts else node.inputs

    def _behind(self) -> dict[Node, dict[Nonlinear, _Link]]:
        """Return, for each node, the maps from which a linear path leads to its output."""
        behind: dict[Node, dict[Nonlinear, _Link]] = {}
        for node in self.nodes:
            links = behind[node] = {}
            linear, isometry = isinstance(node, Linear), getattr(node, "isometry", False)
            for parent in self._passed(node):
                for j, link in behind[parent].items():
                    direct = (linear and link.direct) or (j in links and links[j].direct)
                    links[j] = _Link(isometry and link.isometry, direct)
            if isinstance(node, Nonlinear):
                links[node] = _Link(isometry=True, direct=True)
        return behind

    def _ahead(self) -> dict[Node, dict[Nonlinear, None]]:
        """Return, for each node, the ordered set of maps that a linear path from it leads to."""
        ahead: dict[Node, dict[Nonlinear, None]] = {node: {} for node in self.nodes}
        for node in reversed(self.nodes):
            for parent in self._passed(node):
                ahead[parent] |= ahead[node]
            if isinstance(node, Nonlinear) and node.inputs:
                ahead[node.inputs[0]][node] = None
        return ahead

    def _sizes(self, paths: list[Path]) -> list[int]:
        return [self._widths[path] for path in paths]

    def _orthonormal(self, node: Nonlinear, vectors: Tensor) -> Tensor:
        blocks = unit(vectors).split(self._sizes(self._starting[node]))
        return torch.cat([orthonormal(block) for block in blocks])

    def random_vectors(self) -> Vectors:
        """Draw unit vectors on the CPU, the same ones in every process."""
        generator = torch.Generator().manual_seed(0)
        return {
            node: self._orthonormal(
                node, torch.randn(sum(self._sizes(paths)), *node.shape, generator=generator)
            )
            for node, paths in self._starting.items()
            if paths
        }

    def power_step(self, weights: Weights, vectors: Vectors, noise: Vectors) -> Vectors:
        """Replace each v by AᵀAv, at unit length.

        A trace of ``noise`` keeps every direction alive, so that a vector can follow when another
        singular value takes the lead, and survives a layer that is zero for a while.
        """
        leaves = {node: each.detach().requires_grad_() for node, each in vectors.items()}
        with torch.enable_grad():
            images = list(self._images(weights, leaves).values())
        pulled = torch.autograd.grad(
            images, list(leaves.values()), [unit(each.detach()) for each in images]
        )
        return {
            node: self._orthonormal(
                node, unit(each) + torch.finfo(each.dtype).eps ** 0.5 * noise[node]
            )
            for node, each in zip(leaves, pulled, strict=True)
        }

    def constants(self, weights: Weights, vectors: Vectors, one: Tensor) -> dict[Nonlinear, Tensor]:
        """Return m for each nonlinear map. The vectors are constants for the gradient."""
        images = {
            path: block.reshape(len(block), -1)
            for node, each in self._images(weights, vectors).items()
            for path, block in zip(
                self._ending[node], each.split(self._sizes(self._ending[node])), strict=True
            )
        }
        norms = dict(zip(images, leading_norms(list(images.values())), strict=True))
        constants: dict[Nonlinear, Tensor] = {}
        rests: dict[Nonlinear, Tensor] = {}
        for node, sources in self._sources.items():
            terms = [rests[j] for j, link in sources.items() if link.isometry]
            if paths := self._ending[node]:
                factors = torch.stack([norms[path] for path in paths])
                terms.append(factors @ torch.stack([rests[j] for j, _ in paths]))
            constants[node] = sum(terms[1:], terms[0]) if terms else one
            rests[node] = constants[node] * node.split(weights, self.transformed)[1]
        return constants

    def logit_rows(self, weights: Weights, one: Tensor) -> dict[Nonlinear, Tensor]:
        """Return the matrix, one row a class, of the path from each map's rest ψ to the logits."""
        output = self.nodes[-1]
        needed = upstream(output, self._passed)
        (classes,) = output.shape
        values: dict[Node, Tensor] = {}
        leaves: Vectors = {}
        with torch.enable_grad():
            for node in filter(needed.__contains__, self.nodes):
                given = [values[parent] for parent in self._passed(node)]
                if isinstance(node, Linear):
                    values[node] = node.apply(weights, *given)
                    continue
                leaves[node] = one.new_zeros(classes, *node.shape, requires_grad=True)
                centre, _ = node.split(weights, self.transformed)
                values[node] = sum((centre * each for each in given), leaves[node])
        rows = torch.autograd.grad(
            values[output],
            list(leaves.values()),
            torch.diag(one.expand(classes)),
            create_graph=torch.is_grad_enabled(),
        )
        return {node: each.reshape(classes, -1) for node, each in zip(leaves, rows, strict=True)}

    def _images(self, weights: Weights, vectors: Vectors) -> Vectors:
        """Return Av for every path, by the map at which the path ends."""
        batches: dict[Node, Tensor] = {}
        images: Vectors = {}
        for node in self.nodes:
            parts = []
            if paths := self._arriving[node]:
                like = next(iter(vectors.values()))
                given = [self._pick(batches, each, paths, like) for each in node.inputs]
                if isinstance(node, Linear):
                    parts.append(node.apply(weights, *given))
                else:
                    parts.append(node.split(weights, self.transformed)[0] * given[0])
            if isinstance(node, Nonlinear):
                if paths := self._ending[node]:
                    like = batches[node.inputs[0]]
                    images[node] = self._pick(batches, node.inputs[0], paths, like)
                if node in vectors:
                    parts.append(vectors[node])
            if parts:
                batches[node] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return images

    def _pick(
        self, batches: Mapping[Node, Tensor], node: Node, paths: list[Path], like: Tensor
    ) -> Tensor:
        """Take the rows for ``paths`` from a node's batch; zeros where a path does not cross it."""
        if node not in batches:
            return like.new_zeros(sum(self._sizes(paths)), *node.shape)
        batch = batches[node]
        if paths == self._paths[node]:
            return batch
        key = (node, id(paths), batch.device)
        if key not in self._indices:
            rows = [(path, i) for path in self._paths[node] for i in range(self._widths[path])]
            places = {row: place for place, row in enumerate(rows)}
            index = [places.get((p, i), len(rows)) for p in paths for i in range(self._widths[p])]
            self._indices[key] = torch.tensor(index, device=batch.device), len(rows) in index
        indices, has_gaps = self._indices[key]
        if has_gaps:
            batch = torch.cat([batch, torch.zeros_like(batch[:1])])
        return batch.index_select(0, indices)
