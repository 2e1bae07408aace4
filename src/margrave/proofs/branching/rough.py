"""The float32 search for slopes and multipliers. Nothing that is computed here is a proof."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from margrave.graph.frozen import Graph
from margrave.graph.operators import Add, Affine
from margrave.proofs.branching.exact import kinks
from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.placing import for_searching, moved
from margrave.proofs.walk import rows_at_input

Objective = Callable[[Tensor], Tensor]
STEPS_BETWEEN_REVIEWS = 3


def ascend(
    objective_of: Callable[[Tensor], Objective],
    start: Tensor,
    rates: Tensor,
    ceiling: Tensor | float,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """Raise one value for each row of parameters, from 0 to ``ceiling``, by projected Adam.

    ``objective_of(rows)`` gives the objective of those rows. A row leaves once its value is
    positive. Return the highest values, and their parameters.
    """
    active = torch.arange(len(start), device=start.device)
    objective, parameters, best = objective_of(active), start, start.clone()
    highest = start.new_full((len(start),), -torch.inf)
    mean, square = torch.zeros_like(start), torch.zeros_like(start)
    rates = rates.expand(start.shape)
    for step in range(1, steps + 2):
        with torch.set_grad_enabled(step <= steps):
            trial = parameters.detach().requires_grad_()
            values = objective(trial)
            total = values.sum()
        better = values.detach() > highest[active]
        best[active] = parameters.where(better[:, None], best[active])
        highest[active] = values.detach().where(better, highest[active])
        if not total.requires_grad:
            break
        slopes = torch.autograd.grad(total, trial)[0].nan_to_num_(0.0, 0.0, 0.0)
        mean.lerp_(slopes, 0.3)
        square.lerp_(slopes.square(), 0.05)
        decay = (1 - (step - 1) / steps) * (1 - 0.95**step) ** 0.5 / (1 - 0.7**step)
        move = (mean * rates).div_(square.sqrt().add_(1e-20))
        parameters = parameters.add(move, alpha=decay).clamp_(min=0).clamp_(max=ceiling)
        if step % STEPS_BETWEEN_REVIEWS == 1:
            keep = (~(highest[active] > 0)).nonzero()[:, 0]
            if not len(keep):
                break
            if len(keep) < len(active):
                state = (active, parameters, rates, mean, square)
                active, parameters, rates, mean, square = (each[keep] for each in state)
                objective = objective_of(active)
    return highest, best


def weighted(weights: Tensor, rows: Tensor, needed: Tensor) -> tuple[Tensor, Tensor]:
    """The rough twin of ``exact.mixed``."""
    weights = weights + 1e-12
    weights = weights / weights.sum(1, keepdim=True)
    return (weights[:, :, None] * rows).sum(1), (weights * needed).sum(1)


@dataclass(frozen=True)
class _Layer:
    """A layer's stable neurons act as ``slope · δ + shift``; the others are listed."""

    unstable: Tensor
    slope: Tensor
    shift: Tensor
    centre: Tensor
    leak: Tensor | None


class Pass(NamedTuple):
    """Bounds, the rows at the input, and the coefficients on each layer's unstable ReLUs."""

    values: Tensor
    on_input: Tensor
    coefficients: dict[int, Tensor]


class RoughNetwork:
    """One example's relaxed network up to ``target``, for many domains that share its ranges.

    Signs, slopes and multipliers are ``(domains, count)``: one for each unstable neuron.
    """

    def __init__(self, exact: RelaxedNetwork, target: int, device: torch.device) -> None:
        self.exact, self.target, self.network = exact, target, for_searching(exact, device)
        self.unstable: dict[int, Tensor] = {}
        self.layers: dict[int, _Layer] = {}
        columns = [torch.zeros(4, 0)]
        for index, layer in kinks(exact).items():
            if index > target:
                break
            centre, is_unstable, leak = layer.centre[0], layer.unstable[0], layer.slope
            low, high = centre + layer.low[0], centre + layer.high[0]
            slope = torch.where(is_unstable, 0, torch.where(low + high > 0, 1, leak))
            listed = self.unstable[index] = is_unstable.nonzero()[:, 0]
            shift = slope * centre - layer.op(centre)
            leaks = leak.expand(centre.shape)[listed].float() if layer.leaks else None
            rough = _Layer(listed, slope.float(), shift.float(), centre[listed].float(), leaks)
            self.layers[index] = moved(rough, device)
            chord, bias = (
                high / (high - low),
                _bias(exact.graph, exact.graph.nodes[index].inputs[0]),
            )
            facts = [layer.default_alphas[0], chord, -low * chord, bias]
            columns.append(torch.stack(facts)[:, listed].float())
        self.default_alphas, self.chord, self.height, self.bias = torch.cat(columns, 1).to(device)
        self.count = len(self.chord)

    def by_layer(self, values: Tensor) -> dict[int, Tensor]:
        sizes = [len(each) for each in self.unstable.values()]
        return dict(zip(self.unstable, values.split(sizes, 1) if sizes else (), strict=True))

    def spread(self, values: Tensor) -> dict[int, Tensor]:
        """Give every neuron of each layer a float64 value on the CPU: 0 for the stable ones."""
        whole = {}
        for index, part in self.by_layer(values.cpu().double().nan_to_num(0.0, 0.0, 0.0)).items():
            zeros = part.new_zeros(len(part), self.exact.graph.nodes[index].size)
            whole[index] = zeros.index_copy_(1, self.unstable[index], part)
        return whole

    def backward(
        self, rows: Tensor, alphas: Tensor, signs: Tensor | None = None, betas: Tensor | None = None
    ) -> Pass:
        """Estimate the least of ``rows · δ`` at the target, with one row a domain."""
        chord, height, multipliers = self.chord[None], self.height[None], {}
        if signs is not None and betas is not None:
            free, rising = signs == 0, signs.clamp(min=0)
            alphas, chord = alphas.where(free, rising), chord.where(free, rising)
            height, multipliers = height * free, self.by_layer(betas * signs)
        lower, upper, heights = (self.by_layer(each) for each in (alphas, chord, height))
        total, coefficients = rows.new_zeros(len(rows)), {}

        def rule(index: int, rows: Tensor) -> list[Tensor]:
            nonlocal total
            if (layer := self.layers.get(index)) is None:
                parts, offset = self.network.backward(index, rows[None])
                total = total + offset.flatten() if offset.ndim else total
                return [part[0] for part in parts]
            listed = rows.index_select(1, layer.unstable)
            on_relu = listed if layer.leak is None else listed * (1 - layer.leak)
            below, coefficients[index] = on_relu.clamp(max=0), on_relu.detach()
            earlier = torch.addcmul(below * upper[index], on_relu - below, lower[index])
            if layer.leak is not None:
                earlier = earlier + listed * layer.leak
            if multipliers:
                earlier = earlier - multipliers[index]
            total = total + rows @ layer.shift + earlier @ layer.centre
            total = total + (below * heights[index]).sum(1)
            return [(rows * layer.slope).index_add_(1, layer.unstable, earlier)]

        graph, domain = self.network.graph, self.network.domain
        on_input = rows_at_input(graph, self.target, rows, rule)
        if on_input is None:
            on_input = rows.new_zeros(len(rows), graph.nodes[0].size)
        if domain.ball:
            return Pass(total + domain.lowest(on_input[None])[0], on_input, coefficients)
        middle, half = (domain.low + domain.high)[0] / 2, (domain.high - domain.low)[0] / 2
        return Pass(total + on_input @ middle - on_input.abs() @ half, on_input, coefficients)


def _bias(graph: Graph, index: int) -> Tensor:
    """Return the constant that a node adds itself, or through the summands that it joins."""
    node = graph.nodes[index]
    if isinstance(node.op, Add):
        return _bias(graph, node.inputs[0]) + _bias(graph, node.inputs[1])
    zeros = torch.zeros(node.size, dtype=torch.float64)
    has_bias = isinstance(node.op, Affine) and node.op.bias is not None
    return zeros + node.op.bias if has_bias else zeros  # type: ignore[attr-defined]
