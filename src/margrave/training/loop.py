"""The training loop: load, step, validate, save."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from margrave.analysis.collapse import collapse_warning, unit_shares
from margrave.core import collectives
from margrave.core.devices import is_out_of_memory, own_random_state
from margrave.core.errors import InputError, MargraveError, warn
from margrave.core.evaluation import count_classes, to_model
from margrave.core.extras import require
from margrave.core.interrupts import Interrupted, deferred_signals
from margrave.core.memory import keep_freed_memory
from margrave.core.progress import note, progress
from margrave.data.augmentation import Augmentation
from margrave.data.split import Data
from margrave.objectives.objective import Objective
from margrave.objectives.step import Progress
from margrave.threats.threat import Threat
from margrave.training.batches import Batches, Source
from margrave.training.checkpoints import Checkpoints
from margrave.training.settings import Settings
from margrave.training.stepping import Stepper
from margrave.training.threshold import Threshold
from margrave.training.validation import validate

History = list[dict[str, Any]]


@dataclass
class Position:
    """What a run has done so far. ``sums`` and ``counts`` are this epoch's logs."""

    step: int = 0
    history: History = field(default_factory=list)
    sums: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    best_score: float = -1.0
    best_epoch: int | None = None
    best_weights: dict[str, Tensor] | None = None


class Trainer:
    """Checks everything when it is built, so that bad input stops before any training."""

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        threat: Threat,
        objective: Objective,
        optimizer: Optimizer,
        settings: Settings,
        augmentation: Augmentation,
        generated: Source | None,
    ) -> None:
        if settings.tensorboard:
            require("tensorboard", "tensorboard")
        real, validation = Source(data.train.sample(settings.limit), augmentation), data.validation
        self.model, self.objective, self.optimizer = model, objective, optimizer
        self.threat, self.settings, self.validation = threat, settings, validation
        inputs, labels = real.split.batch(slice(2))
        inputs = to_model(inputs, model)
        classes = count_classes(model, inputs)
        for split in filter(None, (real.split, generated.split if generated else None, validation)):
            split.check_labels(classes)
            if split.stored.is_floating_point():
                for chunk, _ in split.batches():
                    threat.check(chunk)
            else:
                threat.check(split.batch(slice(256))[0])
        if not self._is_finite():
            raise InputError("The model holds NaN or infinite weights before training.")
        with self._memory_advice():
            objective.prepare(model, inputs, labels.to(inputs.device), threat)
            self.batches = Batches(real, generated, settings, inputs, classes)
        rate = settings.false_alarms
        if rate is not None and objective.sigma:
            raise InputError(
                "train.false_alarms sets the threshold of a single pass, which does not bound the "
                "false alarms of the vote. Leave out either it or --smooth."
            )
        self.threshold = None if rate is None else Threshold(model, data, classes, rate)
        self.steps = settings.epochs * self.batches.per_epoch
        self.select = self._criterion()
        self.stepper = Stepper(model, objective, optimizer, self.batches, settings)
        self.position, self._warned = Position(), False

    def _criterion(self) -> str:
        select, estimated = (
            self.settings.select,
            bool(self.objective.estimator or self.objective.intervals),
        )
        if select == "auto":
            # One noisy pass, or an attack on it, says too little of the vote to choose an epoch.
            if not self.validation or self.objective.sigma:
                return "last"
            return "attacked" if self.objective.adversary else "estimated" if estimated else "last"
        if select != "last" and not self.validation:
            raise InputError(f"select={select!r} needs validation examples, and there are none.")
        if select == "estimated" and not estimated:
            raise InputError(
                'select="estimated" needs a term that uses a Lipschitz estimate or intervals.'
            )
        return select

    def fit(self, checkpoints: Checkpoints | None, after_epoch: Callable[[History], None]) -> None:
        """Train to the end, and leave the model in evaluation mode with the chosen weights."""
        keep_freed_memory()
        if checkpoints and (state := collectives.on_main(checkpoints.load)):
            self._restore(state)
            note(f"Resuming at step {self.position.step + 1} of {self.steps}.")
        # Modules that the user froze inside a training model, such as BatchNorm, stay frozen.
        if not self.model.training:
            self.model.train()
        try:
            with (
                own_random_state(self.stepper.device),
                deferred_signals() as signals,
                self._memory_advice(),
            ):
                self._run(checkpoints, after_epoch, signals)
        finally:
            self.stepper.set_rates(1.0)
            self.model.zero_grad()
        if self.position.best_weights is not None:
            self.model.load_state_dict(self.position.best_weights)
        self.model.eval()
        if self.threshold:
            self.threshold.fold()

    @contextmanager
    def _memory_advice(self) -> Iterator[None]:
        """Training never halves its batch unasked, because that would change what is learnt."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            parts = self.settings.accumulate
            raise MargraveError(
                f"Out of memory in training, with {-(-self.settings.batch_size // parts)} examples "
                f"in a pass. Set train.accumulate={2 * parts} to take each step in smaller passes, "
                "or use a smaller model."
            ) from error

    def _run(
        self,
        checkpoints: Checkpoints | None,
        after_epoch: Callable[[History], None],
        signals: list[int],
    ) -> None:
        position, last_save = self.position, time.monotonic()
        with progress("Training", self.steps, position.step) as advance:
            while position.step < self.steps:
                self._step()
                advance(1)
                ends_epoch = position.step % self.batches.per_epoch == 0
                if ends_epoch:
                    self._end_epoch()
                overdue = time.monotonic() - last_save >= self.settings.checkpoint_seconds
                # All processes must agree to save or stop, though only one may have cause to.
                due, signal = map(
                    max, zip(*collectives.gather((overdue, max([0, *signals]))), strict=True)
                )
                if checkpoints and (due or signal or ends_epoch):
                    self._save(checkpoints)
                    last_save = time.monotonic()
                if ends_epoch:
                    after_epoch(position.history)
                if signal:
                    raise Interrupted(signal)

    def _progress(self, step: int) -> Progress:
        epoch, ramp = step // self.batches.per_epoch, self.settings.ramp_factor(step / self.steps)
        return Progress(epoch, self.settings.epochs, step, self.steps, ramp=ramp)

    def _step(self) -> None:
        position, clocks = self.position, _clocks()
        now = self._progress(position.step)
        radius = self.threat.radius * self.settings.radius_factor(now.fraction)
        logs = self.stepper(now, self.threat.at(radius))
        for name, value in (logs | _clocks(since=clocks)).items():
            position.sums[name] = position.sums.get(name, 0.0) + value
            position.counts[name] = position.counts.get(name, 0) + 1
        position.step += 1

    def _pool_logs(self) -> None:
        """Move every process's sums to the main one."""
        pooled: Counter[str] = Counter()
        for sums in collectives.gather({k: float(v) for k, v in self.position.sums.items()}):
            pooled.update(sums)
        self.position.sums = dict(pooled) if collectives.is_main() else {}

    def _end_epoch(self) -> None:
        position, clocks = self.position, _clocks()
        now = self._progress(position.step - 1)
        if end_epoch := getattr(self.optimizer, "end_epoch", None):
            end_epoch()
        if not self._is_finite():
            raise self.stepper.divergence(now)
        scores = self._validate()
        for name, spent in _clocks(since=clocks).items():
            position.sums[name] += spent
        self._pool_logs()
        row = {
            "epoch": now.epoch + 1,
            "lr": float(self.optimizer.param_groups[0]["lr"]),
            "radius": self.threat.radius * self.settings.radius_factor(now.fraction),
            **{
                name: total if name in clocks else total / position.counts.get(name, 1)
                for name, total in position.sums.items()
            },
            **getattr(self.optimizer, "metrics", dict)(),
            **scores,
        }
        position.history.append(collectives.on_main(lambda: row))
        position.sums, position.counts = {}, {}
        score = scores.get(f"validation_{self.select}_accuracy")
        if score is not None and score >= position.best_score and now.ramp == 1:
            position.best_score, position.best_epoch = score, now.epoch + 1
            weights = self.model.state_dict()
            position.best_weights = {
                name: each.to("cpu", copy=True) for name, each in weights.items()
            }
        note(_epoch_line(position.history[-1], self.settings.epochs))
        # A young network may give one answer for a while, so this waits for the second half.
        if (now.ramp == 1 and now.fraction > 0.5) or position.step == self.steps:
            self._warn_of_collapse()

    def _warn_of_collapse(self) -> None:
        if not self._warned and (warning := collapse_warning(self.position.history[-1])):
            self._warned = True
            warn(warning)

    def _validate(self) -> dict[str, float]:
        # BatchNorm's statistics differ between processes; those of the main one are kept.
        if collectives.world_size() > 1:
            buffers = list(self.model.buffers())
            kept = collectives.on_main(lambda: [buffer.cpu() for buffer in buffers])
            for buffer, values in zip(buffers, kept, strict=True):
                buffer.copy_(values)
        if not self.validation:
            return {}
        sigma = self.objective.sigma
        attacks = (self.objective.adversary is not None and not sigma) or self.select == "attacked"
        return validate(
            self.model,
            self.validation,
            self.threat,
            batch_size=-(-self.settings.batch_size // self.settings.accumulate),
            estimator=self.objective.estimator,
            intervals=self.objective.intervals,
            attacked_examples=self.settings.attacked_examples if attacks else 0,
            sigma=sigma,
            balance=bool(self.settings.balance),
        )

    def _is_finite(self) -> bool:
        return bool(torch.stack([each.isfinite().all() for each in self.model.parameters()]).all())

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "objective": self.objective}

    def _save(self, checkpoints: Checkpoints) -> None:
        if not self._is_finite():
            raise self.stepper.divergence(self._progress(self.position.step - 1))
        self._pool_logs()
        state = {name: part.state_dict() for name, part in self._parts().items()}
        collectives.on_main(lambda: checkpoints.save({**state, "position": vars(self.position)}))

    def _restore(self, state: dict[str, Any]) -> None:
        try:
            for name, part in self._parts().items():
                part.load_state_dict(state[name])
            self.position = Position(**state["position"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(f"The checkpoint does not fit this model: {error}") from error
        if not collectives.is_main():
            self.position.sums = {}


def _clocks(since: dict[str, float] | None = None) -> dict[str, float]:
    """Read the clocks so that sums over the processes give wall time and total CPU time."""
    now = {
        "seconds": time.monotonic() / collectives.world_size(),
        "cpu_seconds": time.process_time(),
    }
    return {name: value - since[name] for name, value in now.items()} if since else now


def _epoch_line(row: dict[str, Any], epochs: int) -> str:
    scores = [
        f"{name.split('_')[1]} {value:.1%}"
        for name, value in row.items()
        if name.startswith("validation_")
    ]
    validation = f"  validation: {', '.join(scores)}" if scores else ""
    units = f"  units: {shares}" if (shares := unit_shares(row)) else ""
    figures = f"loss {row['loss']:.4g}{validation}{units}"
    return f"Epoch {row['epoch']}/{epochs}  {figures}  {row['seconds']:.1f} s"
