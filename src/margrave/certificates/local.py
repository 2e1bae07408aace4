"""Local bounds for the examples that the global bound leaves open, cheapest proof first."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from margrave.attacks.pgd import PGD
from margrave.certificates.radii import Prover
from margrave.certificates.record import UNPROVED, Certificate
from margrave.core import collectives
from margrave.core.judging import judging, logits_of, to_model
from margrave.core.progress import progress
from margrave.data.split import Split
from margrave.graph.rounding import UNIT
from margrave.relaxation.ascent import Family, ascend
from margrave.relaxation.ball import Ball
from margrave.relaxation.neighbourhood import Neighbourhood
from margrave.relaxation.quadratic import Quadratic
from margrave.relaxation.ranges import Surveyor
from margrave.relaxation.slopes import Slopes

ENTRIES_AT_ONCE = 2**21
# The global bound is "near" an example when it proves this share of the threat's radius.
NEAR = {"l2": 0.5, "linf": 0.25}
PILOT = 16
# A pilot has failed if its bounds lose this many times the clean margins, or more.
HOPELESS = 4.0
MOST_RIVALS = 32


@dataclass(frozen=True)
class Stage:
    """One attempt: ``operations`` an example on neurons' ranges, then ``steps`` of ascent."""

    method: str
    operations: float
    steps: int


STAGES = {
    "default": (Stage("quadratic", 0, 120), Stage("linear", 6e10, 20)),
    "complete": (
        Stage("quadratic", 0, 600),
        Stage("linear", 3e11, 100),
        Stage("quadratic", 3e11, 400),
    ),
}


def quickly_broken(prover: Prover, split: Split, certificate: Certificate) -> Tensor:
    """Mark the open examples on which a short attack succeeds. This only saves work."""
    attack = PGD(steps=20, loss="margin", start="none", stop_after=0)
    rows = ((certificate.predictions == certificate.labels) & ~certificate.certified).nonzero()[
        :, 0
    ]
    batches, found = rows.split(min(prover.batch_size, 256)) if len(rows) else (), []
    model, mine = prover.model, batches[collectives.share(len(batches))]
    with judging(model), progress("Screening", len(mine)) as advance:
        for batch in mine:
            inputs = to_model(split.batch(batch)[0], model)
            labels = certificate.labels[batch].to(inputs.device)
            points = attack(
                model, inputs, labels, prover.threat, generator=torch.Generator()
            ).points
            with torch.no_grad():
                found += batch[(logits_of(model, points).argmax(1) != labels).cpu()].tolist()
            advance(1)
    broken = torch.zeros(len(split), dtype=torch.bool)
    broken[[row for part in collectives.gather(found) for row in part]] = True
    return broken


class LocalProver:
    def __init__(self, prover: Prover, split: Split, certificate: Certificate) -> None:
        self.prover, self.split, self.certificate = prover, split, certificate
        self.surveyor = Surveyor(prover.analysis)
        self.open_classes = certificate.open_classes.clone()
        self.method = list(certificate.method)
        entries = sum(node.size for node in prover.graph.nodes)
        self.batch_size = min(256, max(1, ENTRIES_AT_ONCE // max(entries, prover.classes**2 // 4)))

    def run(self, broken: Tensor) -> Certificate:
        certificate, threat = self.certificate, self.prover.threat
        hopeful = (certificate.predictions == certificate.labels) & ~broken
        # A radius of 0 stands for a tie or a logit that is not finite, unless the bound overflowed.
        hopeful &= certificate.global_radii > 0
        near = certificate.global_radii >= NEAR[threat.norm] * threat.radius
        order = certificate.global_radii.argsort(descending=True, stable=True)
        warnings = list(certificate.warnings)
        for stage in STAGES[certificate.effort]:
            wanted = hopeful & self.open_classes.any(1) & (near | (stage.operations > 0))
            skipped = self._run_stage(stage, order[wanted[order]])
            if skipped and not near.any():
                warnings.append(
                    f"Local bounds were far from proving the {PILOT} most promising examples at "
                    f"{threat}, so {skipped} others were not tried. Use a smaller radius, or "
                    'effort "complete".'
                )
        proved = torch.tensor([name != UNPROVED for name in self.method])
        return replace(
            certificate,
            radii=torch.where(
                proved, certificate.radii.clamp(min=threat.radius), certificate.radii
            ),
            open_classes=self.open_classes,
            method=tuple(self.method),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _run_stage(self, stage: Stage, rows: Tensor) -> int:
        """Return how many examples were given up after a hopeless pilot."""
        if not len(rows):
            return 0
        with progress(
            f"Local bounds ({stage.method})", len(rows) / collectives.world_size()
        ) as advance:
            phases = rows.tensor_split([PILOT]) if stage.operations else [rows]
            for number, phase in enumerate(filter(len, phases)):
                batches, results = phase.split(self.batch_size), []
                # Neighbouring batches cost about the same, so deal them out in turn.
                for batch in batches[collectives.rank() :: collectives.world_size()]:
                    with torch.no_grad():
                        results.append((batch, *self._attempt(stage, batch)))
                    advance(len(batch))
                results = [each for part in collectives.gather(results) for each in part]
                for batch, still_open, _ in results:
                    self.open_classes[batch] = still_open
                    for row in batch[~still_open.any(1)].tolist():
                        self.method[row] = stage.method
                hopeless = min(float(losses.min()) for _, _, losses in results) > HOPELESS
                if not number and hopeless and self.certificate.effort != "complete":
                    return len(rows) - len(phase)
        return 0

    def _attempt(self, stage: Stage, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes still open, and each example's worst loss as a share of its margin."""
        prover, inputs = self.prover, self.split.batch(batch)[0].cpu()
        labels, still_open = self.certificate.labels[batch], self.open_classes[batch].clone()
        ball = Ball.around(inputs, prover.threat)
        area, logits = self.surveyor.survey(prover.points(inputs), ball, stage.operations)
        gaps = logits.gather(1, labels[:, None]) - logits
        needed = 4 * UNIT * gaps.abs() - gaps + prover.allowance_at(inputs)[:, None]
        identity = torch.eye(prover.classes, dtype=torch.float64)
        rivals = still_open.any(0).nonzero()[:, 0]
        bounds = torch.full_like(gaps, -torch.inf)
        at_once = max(
            1, ENTRIES_AT_ONCE // (len(batch) * max(node.size for node in prover.graph.nodes))
        )
        for part in rivals.split(at_once):
            rows = identity[labels, None] - identity[part]
            bounds[:, part] = area.lowest(prover.graph.last, rows)
        still_open &= ~(bounds > needed)
        family: Family = Quadratic() if stage.method == "quadratic" else Slopes()
        losses = torch.where(still_open, -bounds / gaps, 0)
        if stage.method == "quadratic" and not stage.operations:
            losses = torch.where(still_open, prover.constants[labels] / gaps, 0)
        # An example is lost with its hardest rival, so the others wait for that one.
        hardest = still_open & (identity[losses.argmax(1)] > 0)
        hardest &= still_open.sum(1, keepdim=True) <= MOST_RIVALS
        for pairs in (hardest, still_open):
            if pairs is still_open:
                pairs = still_open & (hardest & ~still_open).any(1, keepdim=True)
            for part in pairs.nonzero().split(2 * self.batch_size) if pairs.any() else ():
                examples, classes = part.T
                rows = identity[labels[examples]] - identity[classes]
                found = _ascended(family, area, examples, rows, needed[examples, classes], stage)
                bounds[examples, classes] = found.maximum(bounds[examples, classes])
            still_open &= ~(bounds > needed)
        return still_open, torch.where(still_open, -bounds / gaps, 0).amax(1)


def _ascended(
    family: Family,
    area: Neighbourhood,
    examples: Tensor,
    rows: Tensor,
    needed: Tensor,
    stage: Stage,
) -> Tensor:
    return ascend(family, area.take(examples), rows, needed, stage.steps)
