"""Tighter hidden ranges: each end of each unstable neuron gets lower slopes of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from margrave.proofs.branching.exact import kinks
from margrave.proofs.branching.rough import Objective, RoughNetwork, ascend
from margrave.proofs.crown.receptive_fields import row_cost
from margrave.proofs.crown.relaxed import RelaxedNetwork

STEPS, RATE = 12, 0.4
ENTRIES_AT_ONCE = 2**20


def tightened(network: RelaxedNetwork, operations: float, device: torch.device) -> RelaxedNetwork:
    """Narrow one example's ranges, layer by layer and loosest first, for about ``operations``."""
    later = list(kinks(network))[1:]
    for done, index in enumerate(later):
        source, layer = network.graph.nodes[index].inputs[0], network.relaxations[index]
        rough = RoughNetwork(network, source, device)
        cost = 2 * STEPS * row_cost(network.graph, source)
        most = int(operations / (len(later) - done) / (2 * cost)) if rough.count else 0
        at_once = 1 + ENTRIES_AT_ONCE // sum(n.size for n in network.graph.nodes[:index])
        # The end that faces the kink goes first: if it settles the neuron, the other is skipped.
        facing = torch.where(2 * layer.centre + layer.low + layer.high > 0, 1.0, -1.0)[0].double()
        for signs in (facing, -facing):
            scores = layer.looseness()[0]
            order = scores.argsort(descending=True, stable=True)
            chosen = order[: min(most, int((scores > 0).sum()))]
            found = torch.full_like(signs, -torch.inf)
            for neurons in chosen.split(at_once) if len(chosen) else ():
                rows = signs.new_zeros(len(neurons), len(signs))
                rows.scatter_(1, neurons[:, None], signs[neurons, None])
                found[neurons] = _lowest(rough, rows, rows @ layer.centre[0])
            found = found - network.slack[index]
            low = torch.where(signs > 0, layer.low.maximum(found), layer.low)
            high = torch.where(signs < 0, layer.high.minimum(-found), layer.high)
            layer, operations = replace(layer, low=low, high=high), operations - cost * len(chosen)
        network = replace(network, relaxations={**network.relaxations, index: layer})
    return network


def _lowest(rough: RoughNetwork, rows: Tensor, at_anchor: Tensor) -> Tensor:
    """Bound ``rows · δ`` in float64, with slopes that were raised until the neuron is stable."""
    start = rough.default_alphas.repeat(len(rows), 1)
    rough_rows, values = rows.to(start), at_anchor.to(start)

    def objective_of(active: Tensor) -> Objective:
        own, value = rough_rows[active], values[active]
        return lambda alphas: rough.backward(own, alphas).values + value

    best = ascend(objective_of, start, start.new_full((), RATE), 1.0, STEPS)[1]
    alphas = {index: each[None] for index, each in rough.spread(best).items()}
    return rough.exact.lowest(rough.target, rows[None], alphas)[0]
