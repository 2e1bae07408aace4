"""The schedule that works on what the global bound leaves open: attacks and verifiers in turn."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, Protocol

import torch
from torch import Tensor

from margrave.certificates.categories import attempt_variants
from margrave.certificates.forecast import forecast_loss
from margrave.certificates.intervals import IntervalStage
from margrave.certificates.journal import answer
from margrave.certificates.radii import ENTRIES_AT_ONCE, Prover
from margrave.certificates.record import UNPROVED, Certificate
from margrave.core import collectives
from margrave.core.devices import in_smaller_batches
from margrave.core.evaluation import placement
from margrave.core.progress import progress
from margrave.data.split import Split
from margrave.proofs.branching.branching import Branching
from margrave.proofs.crown.alpha_crown import AlphaCROWN
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.domain import Domain, L2Ball
from margrave.proofs.property import Property
from margrave.proofs.sdp.sdp_crown import SDPCROWN
from margrave.proofs.sdp.semidefinite import Semidefinite
from margrave.proofs.verifier import Query, Verdicts, Verifier
from margrave.threats.threat import Effort, check_effort

# A stage tries the PILOT most promising examples first. Its rounds double up to ROUND, or go there
# at once after one that proved half. It ends when each of its n bounds, or of the n after the first
# quarter, takes more than 1 + DOUBT / n times the margin, or when the latest FEWEST or more held no
# NEAR_MISS that a tighter verifier might take up.
PILOT, FEWEST, ROUND, DOUBT, NEAR_MISS = 4, 16, 128, 6.0, 1.8
# The forecast is far looser than our bounds. So it is made at half the radius, and rules them out
# only if it still takes this many margins.
OUT_OF_REACH = 200.0


class Step(Protocol):
    """A verifier's stage, or an attack, which only calls ``schedule.give_up``."""

    def run(self, schedule: "Schedule") -> None: ...


@dataclass(frozen=True)
class Stage:
    """A verifier, and which of the open examples it gets.

    ``near`` takes those that the global bound nearly proves. ``closest`` takes those whose best
    bound lost at most that many margins, if the threat's set has that ``shape``. ``most`` caps
    their number, and beyond a pilot so does their ``share`` of all, to keep a small call short.
    A costly verifier takes examples ``singly``, to show its progress, and none whose categories
    may change, since each variant would cost as much again. Except at the complete effort, the
    stage ends after rounds of ``patience`` examples in all without a proof.
    """

    verifier: Verifier
    near: bool = False
    closest: float | None = None
    most: int | None = None
    share: float = 1.0
    shape: Literal["ball", "box", "any"] = "ball"
    singly: bool = False
    patience: int = ROUND

    def run(self, schedule: "Schedule") -> None:
        if self.singly and schedule.prover.threat.swaps:
            return
        radii, threat = schedule.certificate.radii, schedule.threat
        wanted = schedule.hopeful & schedule.open_classes.any(1)
        order = radii.argsort(descending=True, stable=True)
        if self.near:
            wanted &= radii >= schedule.near_share * threat.radius
        if self.closest:
            fits = self.shape in ("any", schedule.shape)
            wanted &= (schedule.losses <= self.closest) & fits
            order = schedule.losses.argsort(stable=True)
        affordable = max(PILOT, math.ceil(self.share * len(radii)))
        rows = order[wanted[order]][: self.most][:affordable]
        # Near examples are promising, and their search takes as long for few as for many.
        pilot = FEWEST if self.near else PILOT
        if schedule.certificate.vacuous and not (self.closest or schedule.prover.threat.swaps):
            pilot = 1  # On a deep network one bound takes seconds, and may miss by far.
            if schedule.rules_out(self.verifier, rows):
                return
        schedule.verify(
            self.verifier, rows, singly=self.singly, pilot=pilot, patience=self.patience
        )


STAGES: dict[Effort, tuple[Stage, ...]] = {
    "quick": (),
    "default": (
        Stage(SDPCROWN(operations=0, steps=120), near=True),
        Stage(AlphaCROWN(operations=6e10, steps=20)),
        Stage(Semidefinite(operations=6e10, steps=28), closest=NEAR_MISS, most=64, patience=8),
        Stage(
            Branching(6e10, domains=128),
            closest=1.5,
            most=128,
            share=1 / 40,
            shape="box",
            singly=True,
            patience=4,
        ),
    ),
    "complete": (
        Stage(SDPCROWN(operations=0, steps=500), near=True),
        Stage(AlphaCROWN(operations=6e11, steps=100)),
        Stage(SDPCROWN(operations=6e11, steps=300), closest=3.0),
        Stage(Semidefinite(operations=6e11, steps=48), closest=3.0),
        Stage(
            Branching(3e11, domains=16000, most_open=2000), closest=4.0, shape="any", singly=True
        ),
    ),
}


def steps_for(effort: Effort, attack: Step) -> list[Step]:
    """Run intervals, then a short attack: no costly verifier is spent on what it breaks."""
    check_effort(effort)
    return [IntervalStage(), *((attack, *STAGES[effort]) if STAGES[effort] else ())]


def _pays(losses: Tensor, last_round: int, patience: int) -> bool:
    """Tell from its ``losses`` so far, which are 0 for a proof, whether a stage should go on."""
    if len(losses) >= patience and losses[-patience:].min() > 0:
        return False
    # The first examples are the most promising, so a lone success there says little of the rest.
    later = losses[len(losses) // 4 :]
    if later.min() > max(NEAR_MISS, 1 + DOUBT / len(later)):
        return False
    limit = max(NEAR_MISS, 1 + DOUBT / len(losses))
    return bool(losses[-max(last_round, FEWEST) :].min() <= limit)


class Schedule:
    """Takes over a global certificate, whose ``open_classes`` are too large to copy.

    Every process runs every step, and all hold the same state between steps.
    """

    def __init__(self, prover: Prover, split: Split, certificate: Certificate) -> None:
        self.prover, self.split, self.certificate = prover, split, certificate
        # Verifiers get one variant of a row at a time, in which the categories are fixed.
        self.threat = prover.threat.within_categories()
        self.bounds = IntermediateBounds(prover.analysis)
        self.hopeful = certificate.predictions == certificate.labels
        self.open_classes = certificate.open_classes
        self.method, self.warnings = list(certificate.method), list(certificate.warnings)
        # The most that an example's best bound so far takes from a margin, in such margins.
        self.losses = torch.full_like(certificate.radii, math.inf)
        self.intervals_came_near = False
        # Inputs at which a verifier saw the wrong answer. They are candidates, not yet breaks.
        self.counterexamples: dict[int, Tensor] = {}
        # The ball and the search's parameters are each as large as the input.
        nodes = prover.graph.nodes
        entries = sum(node.size for node in nodes) + 3 * nodes[0].size
        self.batch_size = min(ROUND // 2, max(1, ENTRIES_AT_ONCE // entries))
        self.fitting = self.batch_size

    def run(self, steps: Sequence[Step]) -> Certificate:
        for step in steps:
            step.run(self)
        certificate, threat = self.certificate, self.prover.threat
        proved = torch.tensor([name != UNPROVED for name in self.method])
        raised = certificate.radii.clamp(min=threat.radius)
        radii, global_radii = (
            torch.where(proved, raised, certificate.radii),
            certificate.global_radii,
        )
        return replace(
            certificate,
            radii=radii.floor() if threat.kind.whole else radii,
            global_radii=global_radii.floor() if threat.kind.whole else global_radii,
            method=tuple(self.method),
            warnings=tuple(self.warnings),
        )

    @cached_property
    def shape(self) -> Literal["ball", "box"]:
        """An l1 or l0 ball has flat sides, so what suits a box suits it too."""
        ball = Domain.around(self.inputs(slice(1)), self.threat).ball
        return "ball" if isinstance(ball, L2Ball) else "box"

    @property
    def near_share(self) -> float:
        """The share of a radius from which the global bound, an l2 one, nearly proves it."""
        return 0.5 if self.shape == "ball" else 0.25

    def inputs(self, examples: Tensor | slice) -> Tensor:
        return self.split.batch(examples)[0].detach().cpu()

    def give_up(self, marked: Tensor) -> None:
        """Keep the marked examples from later steps. This saves work and claims nothing."""
        self.hopeful &= ~marked.cpu()

    def rules_out(self, verifier: Verifier, rows: Tensor) -> bool:
        """Tell, with a warning, whether a forecast finds the first ``rows`` far beyond proof."""
        untouched = self.certificate.effort != "complete" and set(self.method) == {UNPROVED}
        # The forecast ignores intervals, which are far tighter on a network trained for them.
        if not untouched or self.intervals_came_near or not len(rows):
            return False
        for row in rows[:PILOT].split(1):
            domain = Domain.around(self.inputs(row), self.threat.at(self.threat.radius / 2))
            label = int(self.certificate.labels[row])
            if domain.is_sparse or forecast_loss(self.prover.graph, domain, label) < OUT_OF_REACH:
                return False
        self.warnings.append(
            f"An estimate puts local {verifier.name} bounds far from proving even the most "
            f"promising examples at {self.prover.threat}, so they were not tried. "
            'Use a smaller radius, or effort "complete".'
        )
        return True

    def verify(
        self,
        verifier: Verifier,
        rows: Tensor,
        *,
        singly: bool = False,
        pilot: int = PILOT,
        patience: int = ROUND,
    ) -> None:
        """Give these examples to ``verifier``, in this order, for as long as that pays."""
        may_stop = self.certificate.effort != "complete"
        tried, size = 0, pilot if may_stop else ROUND
        rank, ranks = collectives.rank(), collectives.world_size()
        with torch.no_grad(), progress(f"Local bounds ({verifier.name})", len(rows)) as advance:
            while tried < len(rows):
                examples = rows[tried : tried + size]
                results: list[tuple[Tensor, ...]] = []
                for batch in examples.split(1 if singly else self.batch_size)[rank::ranks]:
                    results += self._attempts(verifier, batch)
                    advance(len(batch) * ranks)
                for part in collectives.gather(results):
                    for batch, still_open, losses, refuted, points in part:
                        self.open_classes[batch], self.losses[batch] = still_open, losses
                        self.hopeful[refuted] = False
                        self.counterexamples.update(zip(refuted.tolist(), points, strict=False))
                        for row in batch[~still_open.any(1)].tolist():
                            self.method[row] = verifier.name
                tried += len(examples)
                if may_stop and not _pays(self.losses[rows[:tried]], size, patience):
                    self._warn_if_hopeless(verifier, rows[:tried], len(rows) - tried)
                    return
                if may_stop:
                    goes_well = tried >= PILOT and self.losses[examples].median() == 0
                    size = patience if goes_well else min(max(tried, PILOT - tried), patience)

    def verdicts(
        self, verifier: Verifier, domain: Domain, robust: Property, wanted: Tensor
    ) -> Verdicts:
        query = Query(self.bounds, domain, robust, wanted)
        try:
            return answer(verifier, replace(query, device=placement(self.prover.model)[0]))
        except torch.OutOfMemoryError:
            if len(wanted) > 1:
                raise
            return answer(verifier, query)  # One example cannot be halved, so use the CPU.

    def _warn_if_hopeless(self, verifier: Verifier, tried: Tensor, left: int) -> None:
        if left and self.losses[tried].min() > NEAR_MISS and set(self.method) == {UNPROVED}:
            self.warnings.append(
                f"Local {verifier.name} bounds were far from proving the {len(tried)} most "
                f"promising examples at {self.prover.threat}, so {left} others were not tried. "
                'Use a smaller radius, or effort "complete".'
            )

    def _attempts(self, verifier: Verifier, batch: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Attempt a batch in parts that fit. Its own size must stay the same on all processes."""
        return in_smaller_batches(
            lambda part: self._attempt(verifier, batch[part]),
            len(batch),
            self.fitting,
            on_halving=partial(setattr, self, "fitting"),
        )

    def _attempt(self, verifier: Verifier, batch: Tensor) -> tuple[Tensor, ...]:
        """Return the examples, their open classes, the losses, and who was refuted where."""
        prover, inputs, labels = self.prover, self.inputs(batch), self.certificate.labels[batch]
        attempt, wanted = partial(self._ask, verifier), self.open_classes[batch]
        if prover.threat.swaps:
            found = attempt_variants(
                prover, lambda *given: attempt(*given)[:3], inputs, labels, wanted, len(batch)
            )
            return batch, found[0], found[1], batch[found[2]], inputs[:0]
        still_open, losses, refuted, points = attempt(inputs, labels, wanted)
        return batch, still_open, losses, batch[refuted], points

    def _ask(
        self, verifier: Verifier, inputs: Tensor, labels: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        prover = self.prover
        domain, allowance = Domain.around(inputs, self.threat), prover.allowance_at(inputs)
        robust = Property.robustness(labels, prover.classes, allowance)
        verdicts = self.verdicts(verifier, domain, robust, wanted)
        still_open = wanted & ~verdicts.proved
        logits = prover.graph(domain.anchor).flatten(1)
        kept = (verdicts.lower + allowance[:, None]) / (logits.gather(1, labels[:, None]) - logits)
        losses = (1 - kept).nan_to_num(math.inf).clamp(min=1).where(still_open, 0).amax(1)
        refuted = [each for each, _ in verdicts.counterexamples]
        found = [domain.anchor[:0], *(each[None] for each in verdicts.counterexamples.values())]
        changes = (torch.cat(found) - domain.anchor[refuted]).unflatten(1, inputs.shape[1:])
        points = inputs[refuted] + changes * prover.units
        return still_open, losses, torch.tensor(refuted, dtype=torch.long), points
