"""Stages of attack, and the one place where a candidate becomes a break."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from margrave.attacks.hunt import Hunt, Search
from margrave.attacks.losses import margins
from margrave.attacks.oracle import Oracle
from margrave.attacks.region import Region
from margrave.auditing.state import Stage, State
from margrave.core.collectives import gather, share, world_size
from margrave.core.devices import seed_model
from margrave.core.progress import progress
from margrave.core.threat import Threat
from margrave.data.split import Split

# Jobs are attacked this many batches at a time, and repacked into fewer as examples break.
BATCHES_IN_A_WAVE = 4

Start = Literal["random", "input", "best"]


class Outcome(NamedTuple):
    jobs: Tensor
    points: Tensor
    margins: Tensor
    target_margins: Tensor
    distances: Tensor
    forward_passes: int
    backward_passes: int


class _WatchedHunt(Hunt):
    def __init__(self, tick: Callable[[], None], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.tick = tick

    def review(self, points: Tensor, logits: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        self.tick()
        return super().review(points, logits, *state)


@dataclass
class Campaign:
    """Runs named stages, each once. All processes hold the same state between waves.

    ``judge`` calls the model as it is, and ``guide`` its surrogate, whose clean logits are
    ``logits``. ``on_break`` hears of each wrong answer, and ``on_wave`` of each finished wave.
    """

    split: Split
    threat: Threat
    judge: Oracle
    guide: Oracle
    logits: Tensor
    correct: Tensor
    state: State
    seed: int
    device: torch.device
    on_break: Callable[[int, Tensor], None] = lambda example, point: None
    on_wave: Callable[[], None] = lambda: None

    @property
    def clean_margins(self) -> Tensor:
        return margins(self.logits, self.split.labels).double()

    def inputs(self, examples: Tensor) -> Tensor:
        return self.split.batch(examples)[0].to(self.device, self.state.points.dtype)

    def sample(self, among: Tensor, count: int) -> Tensor:
        """Return up to ``count`` of the marked examples, in an order that only the seed decides."""
        generator = torch.Generator().manual_seed(self._seed_for("sample"))
        order = torch.randperm(len(among), generator=generator)
        return order[among[order]][:count]

    def run(
        self,
        name: str,
        attack: Search,
        examples: Tensor,
        *,
        targets: Tensor | None = None,
        radii: Tensor | None = None,
        start: Start = "random",
        unaided: bool = False,
    ) -> Stage:
        """Attack the jobs, or take up the stage of this name where it stopped.

        Without ``radii`` the aim is a break at the threat, and an example's jobs end with its
        first. An ``unaided`` attack sees the model and not its surrogate.
        """
        stage = self.state.stages.setdefault(name, self._new_stage(examples, targets, radii))
        count = len(stage.examples)
        wave = BATCHES_IN_A_WAVE * (self.guide.batch_size or 1) * world_size()
        with progress(f"Audit: {name}", count, stage.done) as advance:
            while stage.done < count:
                jobs = torch.arange(stage.done, min(stage.done + wave, count))
                size, shown = len(jobs), 0.0

                def tick(step: float = size / (attack.length + 1)) -> None:
                    nonlocal shown
                    shown += step
                    advance(step)

                if radii is None:
                    jobs = jobs[~self.state.broken[stage.examples[jobs]]]
                jobs, outcome = jobs[share(len(jobs))], None
                if len(jobs):
                    oracle = self.judge if unaided else self.guide
                    hunt = self._hunt(name, oracle, jobs, start, radii is None, tick)
                    outcome = self._attack(attack, hunt, jobs, stage)
                for each in filter(None, gather(outcome)):
                    self._absorb(stage, each, comparable=not unaided)
                stage.done += size
                advance(size - shown)
                self.on_wave()
        return stage

    def _seed_for(self, purpose: str) -> int:
        return zlib.crc32(f"{self.seed}/{purpose}".encode())

    def _new_stage(self, examples: Tensor, targets: Tensor | None, radii: Tensor | None) -> Stage:
        unknown = torch.full((len(examples),), torch.inf, dtype=torch.float64)
        return Stage(
            examples,
            torch.full_like(examples, -1) if targets is None else targets,
            torch.full_like(unknown, self.threat.radius) if radii is None else radii.double(),
            self.state.margins[examples],
            unknown,
            unknown.clone(),
            torch.zeros(len(examples), dtype=torch.bool),
            torch.zeros(len(examples), dtype=torch.bool),
        )

    def _hunt(
        self,
        name: str,
        oracle: Oracle,
        jobs: Tensor,
        start: Start,
        together: bool,
        tick: Callable[[], None],
    ) -> Hunt:
        stage, seed = self.state.stages[name], self._seed_for(name)
        examples, targets = stage.examples[jobs], stage.targets[jobs]
        inputs = self.inputs(examples)
        starts = {"random": None, "input": inputs, "best": self.state.points[examples].to(inputs)}
        seed_model(self.device, seed + int(jobs[0]))
        return _WatchedHunt(
            tick,
            oracle,
            Region(inputs, self.threat, stage.radii[jobs]),
            self.split.labels[examples].to(self.device),
            seed=seed,
            seeds=(seed + examples * self.logits.shape[1] + targets + 1) % 2**32,
            targets=targets.to(self.device) if targets[0] >= 0 else None,
            owners=examples.to(self.device) if together else None,
            starts=starts[start],
        )

    def _attack(self, attack: Search, hunt: Hunt, jobs: Tensor, stage: Stage) -> Outcome:
        for oracle in (self.judge, self.guide):
            oracle.forward_passes = oracle.backward_passes = 0
        attack.search(hunt)
        distances = torch.full((len(jobs),), torch.inf, dtype=torch.float64)
        claimed = (hunt.margins <= 0).nonzero()[:, 0].cpu()
        if len(claimed):
            distances[claimed] = self._confirm(stage.examples[jobs[claimed]], hunt.points[claimed])
        return Outcome(
            jobs,
            hunt.points.cpu(),
            hunt.margins.cpu().double(),
            hunt.target_margins.cpu().double(),
            distances,
            self.judge.forward_passes + self.guide.forward_passes,
            self.judge.backward_passes + self.guide.backward_passes,
        )

    def _confirm(self, examples: Tensor, points: Tensor) -> Tensor:
        """Measure each point that is finite, in the box and misclassified; the rest get ∞."""
        inputs, labels = self.inputs(examples), self.split.labels[examples].to(self.device)
        low, high = self.threat.limits(points)
        allowed = (points.isfinite() & (points >= low) & (points <= high)).flatten(1).all(1)
        logits = self.judge.logits(points)
        wrong = (logits.argmax(1) != labels) & ~logits.isnan().any(1)
        # Rounding depends on the batch, so a narrow break must also hold on its own.
        narrow = margins(logits, labels) > -self.judge.tolerance(logits, points.dtype)
        for row in (wrong & narrow).nonzero()[:, 0]:
            wrong[row] = self.judge.logits(points[row][None])[0].argmax() != labels[row]
        exact = self.threat.size(points.cpu().double() - inputs.cpu().double())
        sizes = exact.maximum(self.threat.size(points - inputs).cpu().double())
        return sizes.where((allowed & wrong).cpu(), torch.inf)

    def _absorb(self, stage: Stage, outcome: Outcome, *, comparable: bool) -> None:
        state, jobs, radius = self.state, outcome.jobs, self.threat.radius
        stage.margins[jobs], stage.target_margins[jobs] = outcome.margins, outcome.target_margins
        stage.fell[jobs] = outcome.distances <= stage.radii[jobs]
        for job, point, margin, distance in zip(
            jobs.tolist(),
            outcome.points,
            outcome.margins.tolist(),
            outcome.distances.tolist(),
            strict=True,
        ):
            example = int(stage.examples[job])
            if distance < state.distances[example]:
                self.on_break(example, point)
                state.distances[example] = distance
            if state.broken[example]:
                continue
            if distance <= radius:
                state.points[example] = point
                state.broken[example] = stage.broke[job] = True
            elif comparable and stage.radii[job] <= radius and margin < state.margins[example]:
                state.points[example], state.margins[example] = point, margin
        stage.forward_passes += outcome.forward_passes
        stage.backward_passes += outcome.backward_passes
