"""A cheap estimate of what linear bounds would take from a margin. Nothing here proves.

Linear bounds need a backward pass for each neuron, which takes seconds on a deep network. The
estimate sends a few random changes forward instead (Wong et al., arXiv 1805.12514). For
Cauchy noise c, the median of ``|row · c|`` is the row's l1 norm, and for Gaussian noise the root
mean square is its l2 norm. Those norms are the ranges of a neuron over a box and over a ball.
"""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from margrave.graph.frozen import Graph
from margrave.graph.operators import Add, Affine, Concat, Kink, Operator
from margrave.proofs.domain import Domain, L2Ball

DRAWS = 15


class Sketch(NamedTuple):
    """A node's centre, ``(1, size)``, and random changes of it, ``(draws, size)``.

    The first DRAWS changes are Cauchy noise. Any others are Gaussian.
    """

    centre: Tensor
    changes: Tensor

    @property
    def radius(self) -> Tensor:
        box, ball = self.changes[:DRAWS], self.changes[DRAWS:]
        return box.abs().median(0).values + ball.norm(dim=0) / DRAWS**0.5


def forecast_loss(graph: Graph, domain: Domain, label: int) -> float:
    """Estimate the most that bounds take from a margin of ``label``, in such margins.

    ``domain`` is a box or an l2 ball around one example.
    """
    generator = Generator().manual_seed(0)
    live = {0: _start(domain, generator)}
    for index, node in enumerate(graph.nodes[1:], 1):
        live[index] = _image(node.op, [live[each] for each in node.inputs], generator)
        for source in set(node.inputs):
            if graph.readers[source][-1] == index:
                del live[source]
    leads = Sketch(*(each[:, label, None] - each for each in live[graph.last]))
    logits = graph(domain.anchor).flatten()
    losses = 1 - (leads.centre[0] - leads.radius) / (logits[label] - logits)
    return float(losses.nan_to_num(0.0).max())


def _cauchy(radius: Tensor, generator: Generator) -> Tensor:
    return radius * radius.new_empty(DRAWS, radius.shape[-1]).cauchy_(generator=generator)


def _start(domain: Domain, generator: Generator) -> Sketch:
    half = (domain.high - domain.low) / 2
    if not isinstance(domain.ball, L2Ball):
        return Sketch(domain.anchor + domain.low + half, _cauchy(half, generator))
    noise = half.new_empty(DRAWS, half.shape[1]).normal_(generator=generator)
    # No entry's room exceeds the radius, and a feature's limits can make it far smaller.
    ball = noise * domain.high.maximum(-domain.low)
    return Sketch(domain.anchor, torch.cat([torch.zeros_like(ball), ball]))


def _image(op: Operator, given: list[Sketch], generator: Generator) -> Sketch:
    centre = op(*(each.centre for each in given))
    if isinstance(op, Affine):
        return Sketch(centre, op.map(given[0].changes))
    if isinstance(op, Add | Concat):
        return Sketch(centre, op(*(each.changes for each in given)))
    if isinstance(op, Kink):
        return _between_lines(op, given[0], generator)
    # Other operators count as their tangents, without the gap that a bound would pay for.
    (first,) = given
    step = 1e-6 / (1 + first.changes.abs().amax(1, keepdim=True))
    return Sketch(centre, (op(first.centre + step * first.changes) - centre) / step)


def _between_lines(op: Kink, given: Sketch, generator: Generator) -> Sketch:
    """Enclose a ReLU between its chord and a parallel line. Their gap is a new source of noise."""
    radius = given.radius.clamp(min=1e-12)
    low, high = given.centre - radius, given.centre + radius
    slope = (op(high) - op(low)) / (2 * radius)
    kink = torch.zeros_like(low).clamp(low, high)
    gap = op(low) + slope * (kink - low) - op(kink)
    changes = given.changes * slope
    changes[:DRAWS] += _cauchy(gap / 2, generator)
    return Sketch((op(low) + op(high) - gap) / 2, changes)
