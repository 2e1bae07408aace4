"""A short attack, so that no local bound is spent on an example that is not robust."""

import torch
from torch import Tensor

from margrave.attacks.pgd import PGD
from margrave.certificates.radii import Prover
from margrave.certificates.record import Certificate
from margrave.core import collectives
from margrave.core.judging import judging, logits_of, to_model
from margrave.core.progress import progress
from margrave.data.split import Split


def quickly_broken(prover: Prover, split: Split, certificate: Certificate) -> Tensor:
    """Mark the open examples on which a short attack succeeds. This only saves work."""
    attack = PGD(steps=20, loss="margin", start="none", stop_after=0)
    correct = certificate.predictions == certificate.labels
    rows = (correct & ~certificate.certified).nonzero()[:, 0]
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
