"""Local bounds for the examples that the global bound leaves open, cheapest proof first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from margrave.certificates.radii import Prover
from margrave.certificates.record import UNPROVED, Certificate
from margrave.core import collectives
from margrave.core.devices import in_smaller_batches
from margrave.core.evaluation import placement
from margrave.core.progress import progress
from margrave.data.split import Split
from margrave.graph.rounding import UNIT
from margrave.proofs.ball import Ball
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.margins import Method, margin_changes

ENTRIES_AT_ONCE = 2**21
# The global bound is near an example when it proves this share of the threat's radius.
NEAR = {"l2": 0.5, "linf": 0.25}
# Examples go in order of promise. A stage ends when the bounds of its pilot all lose more than
# HOPELESS times their margins, or when a whole round proves nobody.
PILOT, ROUND, HOPELESS = 16, 128, 4.0


@dataclass(frozen=True)
class Stage:
    """One attempt: ``operations`` an example on neurons' ranges, then ``steps`` of search.

    Without operations it takes the examples that the global bound is near. With ``closest`` it
    takes the closest misses so far: at most ``most``, which lost at most that many margins.
    """

    method: Method
    operations: float
    steps: int
    closest: float | None = None
    most: int | None = None


STAGES = {
    "default": (
        Stage("quadratic", 0, 120),
        Stage("linear", 6e10, 20),
        Stage("semidefinite", 6e10, 28, closest=1.8, most=64),
    ),
    "complete": (
        Stage("quadratic", 0, 500),
        Stage("linear", 6e11, 100),
        Stage("quadratic", 6e11, 300, closest=3.0),
        Stage("semidefinite", 6e11, 48, closest=3.0),
    ),
}


class LocalProver:
    """Takes over a global certificate, whose ``open_classes`` are too large to copy."""

    def __init__(self, prover: Prover, split: Split, certificate: Certificate) -> None:
        self.prover, self.split, self.certificate = prover, split, certificate
        self.surveyor = IntermediateBounds(prover.analysis)
        self.open_classes = certificate.open_classes
        self.method = list(certificate.method)
        self.warnings = list(certificate.warnings)
        # The most that an example's best bound so far takes from a margin, in such margins.
        self.losses = torch.full_like(certificate.radii, math.inf)
        # The ball and the search's parameters are each as large as the input.
        nodes = prover.graph.nodes
        entries = sum(node.size for node in nodes) + 3 * nodes[0].size
        self.batch_size = min(ROUND // 2, max(1, ENTRIES_AT_ONCE // entries))
        self.fitting = self.batch_size

    def run(self, skipped: Tensor) -> Certificate:
        certificate, threat = self.certificate, self.prover.threat
        hopeful = (certificate.predictions == certificate.labels) & ~skipped
        near = certificate.radii >= NEAR[threat.norm] * threat.radius
        for stage in STAGES[certificate.effort]:
            wanted = hopeful & self.open_classes.any(1) & (near | (stage.operations > 0))
            order = certificate.radii.argsort(descending=True, stable=True)
            if stage.closest:
                wanted &= (self.losses <= stage.closest) & (threat.norm == "l2")
                order = self.losses.argsort(stable=True)
            self._run_stage(stage, order[wanted[order]][: stage.most])
        proved = torch.tensor([name != UNPROVED for name in self.method])
        raised = certificate.radii.clamp(min=threat.radius)
        return replace(
            certificate,
            radii=torch.where(proved, raised, certificate.radii),
            method=tuple(self.method),
            warnings=tuple(self.warnings),
        )

    def _run_stage(self, stage: Stage, rows: Tensor) -> None:
        may_stop = self.certificate.effort != "complete"
        rounds = [each for each in (rows[:PILOT], *rows[PILOT:].split(ROUND)) if len(each)]
        rank, ranks = collectives.rank(), collectives.world_size()
        with torch.no_grad(), progress(f"Local bounds ({stage.method})", len(rows)) as advance:
            for number, examples in enumerate(rounds):
                results: list[tuple[Tensor, Tensor, Tensor]] = []
                for batch in examples.split(self.batch_size)[rank::ranks]:
                    results += self._attempts(stage, batch)
                    advance(len(batch) * ranks)
                for part in collectives.gather(results):
                    for batch, still_open, losses in part:
                        self.open_classes[batch], self.losses[batch] = still_open, losses
                        for row in batch[~still_open.any(1)].tolist():
                            self.method[row] = stage.method
                if may_stop and self.losses[examples].min() > (0 if number else HOPELESS):
                    if not number and len(rounds) > 1 and set(self.method) == {UNPROVED}:
                        self._warn(stage, len(rows) - PILOT)
                    return

    def _warn(self, stage: Stage, skipped: int) -> None:
        self.warnings.append(
            f"Local {stage.method} bounds were far from proving the {PILOT} most promising "
            f"examples at {self.prover.threat}, so {skipped} others were not tried. Use a "
            'smaller radius, or effort "complete".'
        )

    def _attempts(self, stage: Stage, batch: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Attempt a batch in parts that fit. Its own size must stay the same on all processes."""

        def remember(size: int) -> None:
            self.fitting = size

        return in_smaller_batches(
            lambda part: self._attempt(stage, batch[part]),
            len(batch),
            self.fitting,
            on_halving=remember,
        )

    def _attempt(self, stage: Stage, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the examples, the classes that stay open, and the examples' losses."""
        prover, inputs = self.prover, self.split.batch(batch)[0].detach().cpu()
        labels, wanted = self.certificate.labels[batch], self.open_classes[batch]
        ball = Ball.around(inputs, prover.threat)
        area, logits = self.surveyor.survey(prover.points(inputs), ball, stage.operations)
        gaps = logits.gather(1, labels[:, None]) - logits
        needed = 4 * UNIT * gaps.abs() - gaps + prover.allowance_at(inputs)[:, None]
        search = partial(margin_changes, area, labels, wanted, needed, stage.method, stage.steps)
        try:
            bounds = search(placement(prover.model)[0])
        except torch.OutOfMemoryError:
            if len(batch) > 1:
                raise
            bounds = search(torch.device("cpu"))  # One example cannot be halved.
        still_open = wanted & ~(bounds > needed)
        losses = (-bounds / gaps).nan_to_num(math.inf).clamp(min=1)
        return batch, still_open, torch.where(still_open, losses, 0).amax(1)
