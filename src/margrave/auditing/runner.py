"""Stages of attack, and the one place where a candidate becomes a break."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from margrave.attacks.losses import margins
from margrave.attacks.oracle import Oracle
from margrave.attacks.search import Search, SearchState
from margrave.auditing.batching import by_batch, shrink
from margrave.auditing.points import distances
from margrave.auditing.state import Clean, Stage, State
from margrave.core.collectives import gather, share
from margrave.core.devices import in_smaller_batches, is_out_of_memory, seed_model
from margrave.core.interrupts import uninterrupted
from margrave.core.progress import progress
from margrave.data.split import Split
from margrave.threats.threat import Threat

Start = Literal["random", "input", "best"]


class Outcome(NamedTuple):
    jobs: Tensor
    points: Tensor
    margins: Tensor
    target_margins: Tensor
    distances: Tensor
    forward_passes: int
    backward_passes: int


class _WatchedSearch(SearchState):
    def __init__(self, tick: Callable[[], None], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.tick = tick

    def review(self, points: Tensor, logits: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        self.tick()
        return super().review(points, logits, *state)


@dataclass
class AttackRunner:
    """Runs named stages, each once. All processes hold the same state between waves.

    ``judge`` calls the model as it is, and ``guide`` its surrogate. A wave has at most ``wave``
    jobs. ``on_break`` hears of each wrong answer, and ``on_wave`` of each finished wave.
    """

    split: Split
    threat: Threat
    judge: Oracle
    guide: Oracle
    clean: Clean
    state: State
    seed: int
    device: torch.device
    wave: int
    on_break: Callable[[int, Tensor], None] = lambda example, point: None
    on_wave: Callable[[], None] = lambda: None

    @property
    def correct(self) -> Tensor:
        return self.clean.correct

    def inputs(self, examples: Tensor) -> Tensor:
        """Return the inputs as they were given, on the model's device."""
        return self.split.batch(examples)[0].to(self.device)

    def by_batch(
        self, work: Callable[[Tensor], Sequence[Tensor]], examples: Tensor
    ) -> list[Tensor]:
        """Join what ``work`` makes of each batch. A random model draws the same each time."""
        seed_model(self.device, self._seed_for("batches"))
        return by_batch(work, examples, (self.judge, self.guide))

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
        oracle, first = self.judge if unaided else self.guide, stage.done
        count, shown = len(stage.examples), float(first)

        def show(done: float) -> None:
            nonlocal shown
            advance(done - shown)
            shown = done

        def wave(part: slice) -> tuple[int, list[Outcome]]:
            jobs = torch.arange(first + part.start, first + part.stop)
            step = len(jobs) / (attack.length + 1)
            show(stage.done)
            if radii is None:
                jobs = jobs[~self.state.broken[stage.examples[jobs]]]
            jobs = jobs[share(len(jobs))]

            def work() -> Outcome:
                together = radii is None
                hunt = self._hunt(name, oracle, jobs, start, together, lambda: show(shown + step))
                return self._attack(attack, hunt, jobs, stage)

            return first + part.stop, _gathered(work if len(jobs) else None)

        with progress(f"Audit: {name}", count, first) as advance:
            waves = in_smaller_batches(wave, count - first, self.wave, on_halving=self._shrink)
            for done, outcomes in waves:
                with uninterrupted():
                    while outcomes:  # Emptied, so that the next wave has their memory.
                        self._absorb(stage, outcomes.pop(0), comparable=not unaided)
                    stage.done = done
                show(done)
                self.on_wave()
        return stage

    def confirm(self, examples: Tensor, points: Tensor) -> Tensor:
        """Measure each point that is finite, in the box and misclassified; the rest get ∞."""
        labels = self.split.labels[examples].to(self.device)
        logits = self.judge.logits(points)
        wrong = (logits.argmax(1) != labels) & ~logits.isnan().any(1)
        # Rounding depends on the batch, so a narrow break must also hold on its own.
        narrow = margins(logits, labels) > -self.judge.tolerance(logits, points.dtype)
        for row in (wrong & narrow).nonzero()[:, 0].tolist():
            wrong[row] = self.judge.logits(points[row][None])[0].argmax() != labels[row]
        return distances(points, self.inputs(examples), self.threat).where(wrong, torch.inf).cpu()

    def _shrink(self, wave: int) -> None:
        self.wave = wave
        shrink((self.judge, self.guide), wave)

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
    ) -> SearchState:
        stage, seed = self.state.stages[name], self._seed_for(name)
        examples, targets = stage.examples[jobs], stage.targets[jobs]
        region = self.threat.region(
            self.inputs(examples), stage.radii[jobs], self.state.points.dtype
        )
        starts = None if start == "random" else region.centres
        if start == "best":
            starts = self.state.points[examples].to(self.device).clamp(region.low, region.high)
        seed_model(self.device, seed + int(jobs[0]))
        return _WatchedSearch(
            tick,
            oracle,
            region,
            self.split.labels[examples].to(self.device),
            seed=seed,
            seeds=(seed + examples * self.clean.classes + targets + 1) % 2**32,
            targets=targets.to(self.device) if targets[0] >= 0 else None,
            owners=examples if together else None,
            starts=starts,
        )

    def _attack(self, attack: Search, hunt: SearchState, jobs: Tensor, stage: Stage) -> Outcome:
        for oracle in (self.judge, self.guide):
            oracle.forward_passes = oracle.backward_passes = 0
        attack.search(hunt)
        sizes = torch.full((len(jobs),), torch.inf, dtype=torch.float64)
        claimed = (hunt.margins <= 0).nonzero()[:, 0].cpu()
        if len(claimed):
            points = hunt.points[claimed.to(self.device)]
            sizes[claimed] = self.confirm(stage.examples[jobs[claimed]], points)
        return Outcome(
            jobs,
            hunt.points.cpu(),
            hunt.margins.cpu().double(),
            hunt.target_margins.cpu().double(),
            sizes,
            self.judge.forward_passes + self.guide.forward_passes,
            self.judge.backward_passes + self.guide.backward_passes,
        )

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


def _gathered(work: Callable[[], Outcome] | None) -> list[Outcome]:
    """Return every process's outcome. If one runs out of memory all do, and so stay in step."""
    outcome: Outcome | MemoryError | None
    try:
        outcome = work() if work else None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        outcome = MemoryError(str(error))
    outcomes = gather(outcome)
    for each in outcomes:
        if isinstance(each, MemoryError):
            raise each
    return [each for each in outcomes if isinstance(each, Outcome)]
