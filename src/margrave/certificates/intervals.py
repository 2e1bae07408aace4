"""The first step of every schedule: intervals, which cost less than any attack."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from margrave.certificates.categories import attempt_variants
from margrave.core import collectives
from margrave.core.devices import in_smaller_batches
from margrave.core.progress import progress
from margrave.proofs.domain import Domain
from margrave.proofs.interval import IntervalBounds
from margrave.proofs.property import Property
from margrave.proofs.verifier import Query

if TYPE_CHECKING:
    from margrave.certificates.schedule import Schedule

# The PILOT most promising examples go first, with as many from all over the rest. If intervals
# take HOPELESS times the margin from each, as on most l2 networks, the others are not tried.
PILOT, HOPELESS = 8, 30.0


class IntervalStage:
    """Bounds every open example. The classes that it closes stay closed for later verifiers."""

    def run(self, schedule: "Schedule") -> None:
        order = schedule.certificate.radii.argsort(descending=True, stable=True)
        rows = order[(schedule.hopeful & schedule.open_classes.any(1))[order]]
        first = torch.zeros(len(rows), dtype=torch.bool)
        first[:PILOT] = first[PILOT :: max(1, len(rows) // PILOT)] = True
        promising = self._verify(schedule, rows[first], pilot=True)
        schedule.intervals_came_near = promising
        if promising or schedule.certificate.effort == "complete":
            self._verify(schedule, rows[~first], pilot=False)

    def _verify(self, schedule: "Schedule", rows: Tensor, *, pilot: bool) -> bool:
        """Record what is proved. Of a ``pilot``, tell whether any example was not hopeless."""
        if not len(rows):
            return False
        prover, labels = schedule.prover, schedule.certificate.labels
        attempt = partial(_attempt, schedule, pilot)
        # A node holds a centre, a radius and two ends, where the global bound holds one value.
        size = max(1, prover.batch_size // 4)
        batches = collectives.share(-(-len(rows) // size))
        mine = rows[batches.start * size : batches.stop * size]
        near = torch.zeros(len(mine), dtype=torch.bool)

        def work(part: slice) -> int:
            batch = mine[part]
            given = schedule.inputs(batch), labels[batch], schedule.open_classes[batch]
            if prover.threat.swaps:
                still_open, losses, _ = attempt_variants(prover, attempt, *given, len(batch))
            else:
                still_open, losses, _ = attempt(*given)
            schedule.open_classes[batch], near[part] = still_open, losses < HOPELESS
            return len(batch)

        with torch.no_grad(), progress("Intervals", len(mine)) as advance:
            for done in in_smaller_batches(work, len(mine), size):
                advance(done)
        if collectives.world_size() > 1:
            for theirs, still_open in collectives.gather((mine, schedule.open_classes[mine])):
                schedule.open_classes[theirs] = still_open
        for row in rows[~schedule.open_classes.any(1)[rows]].tolist():
            schedule.method[row] = IntervalBounds.name
        return any(collectives.gather(bool(near.any())))


def _attempt(
    schedule: "Schedule", pilot: bool, inputs: Tensor, labels: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes that stay open, the margins that a ``pilot`` lost, and nobody refuted."""
    prover, domain = schedule.prover, Domain.around(inputs, schedule.threat)
    robust = Property.robustness(labels, prover.classes, prover.allowance_at(inputs))
    verdicts = IntervalBounds().verify(Query(schedule.bounds, domain, robust, wanted))
    still_open = wanted & ~verdicts.proved
    losses = torch.zeros(len(inputs), dtype=torch.float64)
    if pilot:
        logits = prover.graph(domain.anchor).flatten(1)
        kept = verdicts.lower / (logits.gather(1, labels[:, None]) - logits)
        losses = (1 - kept).nan_to_num(torch.inf).where(still_open, 0).amax(1)
    return still_open, losses, labels[:0]
