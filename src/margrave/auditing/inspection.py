"""A first look at a model: how it must be attacked, and what its gradients are worth."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor, nn

from margrave.attacks.hunt import nearest_rivals
from margrave.attacks.losses import lead_of, margin, margins, pick
from margrave.attacks.oracle import Oracle
from margrave.attacks.pgd import start_points
from margrave.attacks.region import Region, unit_length
from margrave.auditing.surrogate import Surrogate, Watch
from margrave.core.judging import logits_of
from margrave.core.threat import Threat

# Losses on probabilities work best when an example's logits have about this deviation.
LOGIT_SPREAD = 3.0
# Beyond this margin, the float32 gradient of cross-entropy underflows.
SATURATED_MARGIN = 100.0


@dataclass(frozen=True)
class Traits:
    """What a sample of ``sampled`` examples shows. The whole numbers count examples of it."""

    sampled: int
    random: bool
    jitter: float
    probabilities: bool
    differentiates: bool
    saturated: int
    dead: int
    slopes_measured: int
    slopes_wrong: int
    # The median cosine between the gradients before and after a full-size step.
    steadiness: float
    # The interquartile range of the margins over their median; ∞ if the sample cannot tell.
    margin_spread: float
    straight_through: bool
    gain: float

    def surrogate(self, model: nn.Module) -> Surrogate:
        return Surrogate(model, self.probabilities, self.straight_through, self.gain)


def fitting_batch_size(model: nn.Module, example: Tensor) -> int:
    """Choose a batch size from the memory that one more example adds to a backward pass."""

    def saved_bytes(count: int) -> int:
        sizes = []

        def pack(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        points = example.expand(count, *example.shape[1:]).clone().requires_grad_()
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        # A model that refuses gradients saves nothing.
        with suppress(RuntimeError), torch.enable_grad(), hooks:
            logits_of(model, points)
        return sum(sizes)

    each = max(saved_bytes(3) - saved_bytes(2), 0) + 32 * example.numel()
    if example.device.type != "cpu":
        return max(1, min(1024, 2**31 // each))
    # A CPU is fastest while a batch stays near its cache, but large layers want a few rows.
    return max(1, min(512, max(2**24 // each, min(32, 2**30 // each))))


def inspect(model: nn.Module, oracle: Oracle, inputs: Tensor, threat: Threat) -> Traits:
    """Examine the model on ``inputs``, through an ``oracle`` that calls it as it is."""
    with Watch() as watch:
        oracle.logits(inputs[:2])
    draws = torch.stack([oracle.logits(inputs) for _ in range(5)])
    outputs, precision = draws[0], torch.finfo(inputs.dtype).eps
    random = bool((draws.std(0).amax(1) > max(1e-4, 4 * precision) * outputs.norm(dim=1)).any())
    sums_to_one = (outputs.sum(1) - 1).abs() <= max(1e-5, 4 * precision)
    probabilities = bool((outputs >= 0).all() and sums_to_one.all())
    predictions = outputs.argmax(1)
    rows = torch.arange(len(inputs), device=inputs.device)

    def dead() -> int:
        gradient = oracle.probe(inputs, predictions, rows, margin).gradient
        return int((gradient.flatten(1) == 0).all(1).sum())

    dead_as_given = dead()
    gains = outputs.new_empty(0) if random else _short_step_gains(oracle, inputs, outputs, threat)
    steadiness = _steadiness(oracle, inputs, outputs, threat)
    surrogate = oracle.model = Surrogate(model, probabilities)
    if 2 * dead_as_given > len(inputs):
        before = dead()
        oracle.model = replace(surrogate, straight_through=True)
        surrogate = oracle.model if dead() < before else surrogate
    logits = torch.stack([oracle.logits(inputs) for _ in range(5 if random else 1)])
    oracle.model = model
    spread = float(logits.mean(0).std(1).median())
    gain = LOGIT_SPREAD / spread if 1e-20 < spread < 1e20 else 1.0
    deviation = float(logits.var(0).mean().sqrt()) if random else 0.0
    return Traits(
        sampled=len(inputs),
        random=random,
        # Two deviations of a difference of two logits.
        jitter=2 * 2**0.5 * deviation * gain,
        probabilities=probabilities,
        differentiates=watch.differentiates,
        saturated=int((margins(outputs, predictions) > SATURATED_MARGIN).sum()),
        dead=dead_as_given,
        slopes_measured=len(gains),
        slopes_wrong=int(((gains < 0.5) | (gains > 2)).sum()),
        steadiness=steadiness,
        margin_spread=_margin_spread(logits.mean(0)),
        straight_through=surrogate.straight_through,
        gain=gain,
    )


def _margin_spread(logits: Tensor) -> float:
    predictions = logits.argmax(1)
    if len(logits) < 16 or len(predictions.unique()) < 2:
        return torch.inf
    low, middle, high = margins(logits, predictions).quantile(logits.new_tensor([0.25, 0.5, 0.75]))
    return float(((high - low) / middle).nan_to_num(torch.inf, torch.inf))


def _steadiness(oracle: Oracle, inputs: Tensor, logits: Tensor, threat: Threat) -> float:
    predictions, region = logits.argmax(1), Region(inputs, threat)
    loss = lead_of(nearest_rivals(logits, predictions, 1)[:, 0])
    rows = torch.arange(len(inputs), device=inputs.device)
    before = oracle.probe(inputs, predictions, rows, loss).gradient
    moved = region.project(inputs + region.radii * region.direction(before))
    after = oracle.probe(moved, predictions, rows, loss).gradient
    first, second = (unit_length(region.raw(each.to(logits.dtype))) for each in (before, after))
    return float((first * second).flatten(1).sum(1).median())


def _short_step_gains(oracle: Oracle, inputs: Tensor, logits: Tensor, threat: Threat) -> Tensor:
    """Take a short step up the gradient, and divide each measurable gain by its promise."""
    predictions, region = logits.argmax(1), Region(inputs, threat)
    rivals = nearest_rivals(logits, predictions, 1)[:, 0]
    rows = torch.arange(len(inputs), device=inputs.device)
    # Away from the input itself, where a blank background puts many units exactly on a kink.
    points = start_points(region, "uniform", Generator().manual_seed(0))
    _, before, gradient = oracle.probe(points, predictions, rows, lead_of(rivals))
    moved = region.project(points + 0.01 * region.radii * region.direction(gradient))
    after = oracle.logits(moved)
    gain = pick(after, rivals) - pick(after, predictions) - before
    promise = ((moved - points) * gradient).flatten(1).sum(1)
    return (gain / promise)[promise > 4 * oracle.tolerance(after, inputs.dtype)]
