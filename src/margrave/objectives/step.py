"""One training batch, as the terms of an objective see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from torch import Generator, Tensor, nn

from margrave.attacks.base import Attack
from margrave.attacks.driver import propose
from margrave.core.caching import constant_weights
from margrave.core.errors import InputError
from margrave.core.outputs import unsquashed_logits
from margrave.core.registry import Registry
from margrave.estimates import Estimate
from margrave.estimates.interval_rules import Statistics
from margrave.estimates.intervals import IntervalNetwork
from margrave.objectives.noise import Noise
from margrave.threats.threat import Threat


@dataclass(frozen=True)
class Progress:
    """How far training is. ``epoch`` and ``step`` count from 0 over the whole run."""

    epoch: int = 0
    epochs: int = 1
    step: int = 0
    steps: int = 1
    # False for the later batches of one accumulated optimizer step.
    first_batch: bool = True
    # The share of its final value that ``train.ramp`` allows the radius by now.
    ramp: float = 1.0

    @property
    def fraction(self) -> float:
        return self.step / self.steps


@dataclass
class Step:
    """A batch, and what terms share about it. Each shared value is computed on first use, once.

    ``inputs`` are ``(batch, ...)``, ``labels`` ``(batch,)`` and ``logits`` ``(batch, classes)``.
    ``threat`` has the training radius of the moment. ``targets`` is what a loss should fit: the
    labels, or class probabilities after mixup, where ``labels`` is the dominant class.
    In training for smoothing, the batch consists of noisy copies, which ``noise`` describes.
    """

    model: nn.Module
    inputs: Tensor
    labels: Tensor
    threat: Threat
    progress: Progress = field(default_factory=Progress)
    generator: Generator = field(default_factory=Generator)
    adversary: Attack | None = None
    estimator: Callable[[], Estimate] | None = None
    mixed_targets: Tensor | None = None
    logs: dict[str, Tensor | float] = field(default_factory=dict)
    noise: Noise | None = None
    intervals: IntervalNetwork | None = None

    @property
    def targets(self) -> Tensor:
        return self.labels if self.mixed_targets is None else self.mixed_targets

    @cached_property
    def _clean_pass(self) -> tuple[Tensor, Statistics]:
        if self.intervals:
            return self.intervals.measured_pass(self.inputs)
        return unsquashed_logits(self.model, self.inputs), {}

    @cached_property
    def logits(self) -> Tensor:
        return self._clean_pass[0]

    @property
    def statistics(self) -> Statistics:
        """What BatchNorm measured on the clean batch, for intervals to use too."""
        return self._clean_pass[1]

    @property
    def interval_network(self) -> IntervalNetwork:
        """Differentiable intervals. Once a rehearsal has asked for them, every step has them."""
        if self.intervals is None:
            self.intervals = IntervalNetwork(self.model, tuple(self.inputs.shape[1:]))
        return self.intervals

    @cached_property
    def adversarial_inputs(self) -> Tensor:
        if self.adversary is None:
            raise InputError("A term needs adversarial inputs, but the objective has no adversary.")
        # SmoothAdv seeks one change for all the copies of an input; others attack each copy.
        with_noise = getattr(self.adversary, "with_noise", None)
        noise = self.noise if with_noise else None
        attack = with_noise(noise.values) if with_noise and noise else self.adversary
        batch = noise or self
        with constant_weights():
            found = propose(
                attack, self.model, batch.inputs, batch.labels, batch.threat, self.generator
            )
        self.log("attack_steps", found.steps.float().mean())
        if describe := getattr(self.adversary, "describe", None):
            self.logs.update(describe(found))
        return noise.added_to(found.points.detach()) if noise else found.points.detach()

    @cached_property
    def adversarial_logits(self) -> Tensor:
        return unsquashed_logits(self.model, self.adversarial_inputs)

    @cached_property
    def estimate(self) -> Estimate:
        """Differentiable estimates of the margins' slopes, per unit of the threat's radius."""
        if self.estimator is None:
            raise InputError("A term needs a Lipschitz estimate; call it through an Objective.")
        return self.estimator()

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number, which the run's metrics give as a mean over the epoch."""
        self.logs[name] = value.detach() if isinstance(value, Tensor) else value


class Term(Protocol):
    """One summand of the loss: a mean over the batch.

    A term may also offer ``prepare(model, input_shape)``, called once before training, and
    ``state_dict`` with ``load_state_dict`` for what checkpoints must keep.
    """

    def __call__(self, step: Step) -> Tensor: ...


TERMS: Registry[Term] = Registry("term", "margrave.objectives")
