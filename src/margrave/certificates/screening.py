"""A short attack, so that no local bound is spent on an example that is not robust."""

import math
import warnings

import torch

from margrave.attacks.driver import find_breaks, suited
from margrave.attacks.pgd import PGD
from margrave.certificates.schedule import Schedule
from margrave.core import collectives
from margrave.core.devices import in_smaller_batches
from margrave.core.errors import MargraveWarning
from margrave.core.evaluation import judging, placement
from margrave.core.progress import progress

# An attack holds some thirty copies of its inputs, so a CPU takes only this many values at once.
INPUT_VALUES_AT_ONCE = 2**19


class Screening:
    """Gives up the open examples on which a short attack succeeds."""

    def run(self, schedule: Schedule) -> None:
        prover, split, certificate = schedule.prover, schedule.split, schedule.certificate
        attack = suited(prover.threat, PGD(steps=20, loss="margin", start="none", stop_after=0))
        rows = (schedule.hopeful & ~certificate.certified).nonzero()[:, 0]
        model, size = prover.model, min(prover.batch_size, 256)
        if placement(model)[0].type == "cpu":
            size = max(1, min(size, INPUT_VALUES_AT_ONCE // math.prod(split.input_shape)))
        batches = collectives.share(-(-len(rows) // size))
        mine = rows[batches.start * size : batches.stop * size]
        broken = torch.zeros(len(split), dtype=torch.bool)

        def screen(part: slice) -> int:
            batch = mine[part]
            inputs = split.batch(batch)[0].to(placement(model)[0])
            labels = certificate.labels[batch].to(inputs.device)
            found = find_breaks(attack, model, inputs, labels, prover.threat, torch.Generator())
            broken[batch] = found.cpu()
            return len(batch)

        with judging(model), progress("Screening", len(mine)) as advance, warnings.catch_warnings():
            warnings.simplefilter("ignore", MargraveWarning)  # A weak attack costs only time here.
            for done in in_smaller_batches(screen, len(mine), size):
                advance(done)
        schedule.give_up(torch.stack(collectives.gather(broken)).any(0))
