"""Attack the smoothed classifier. Fooling one pass of the model would refute nothing."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Generator, Tensor, nn

from margrave.attacks.driver import distances, propose, replay
from margrave.attacks.smooth_adv import SmoothAdv
from margrave.core.collectives import on_main
from margrave.core.contents import digest
from margrave.core.devices import in_smaller_batches
from margrave.core.errors import SoundnessError
from margrave.core.evaluation import judging
from margrave.core.progress import progress
from margrave.data.split import Split
from margrave.smoothing.certify import ANSWER_DRAWS
from margrave.smoothing.record import SmoothedCertificate
from margrave.smoothing.saving import Saved
from margrave.smoothing.statistics import Array, beats
from margrave.smoothing.voting import BLOCK, Purpose, Voter
from margrave.threats.threat import Effort

# The steps, the noisy copies in each, and how many certified examples are attacked as a check.
PLANS: dict[Effort, tuple[int, int, int | None]] = {
    "quick": (8, 8, 8),
    "default": (20, 16, 32),
    "complete": (50, 64, None),
}
# Broken certificates that chance explains less often than this are a fault.
IMPLAUSIBLE = 1e-6


@dataclass(frozen=True, eq=False)
class SmoothedAudit:
    """``broken`` marks a point within the threat where fresh votes prefer a rival to the label."""

    certificate: SmoothedCertificate
    effort: Effort
    attacked: Tensor
    broken: Tensor
    warnings: tuple[str, ...]

    def record(self) -> dict[str, Any]:
        record, count = self.certificate.record(), len(self.broken)
        holds = (self.certificate.predictions == self.certificate.labels) & ~self.broken
        steps, copies, _ = PLANS[self.effort]
        return record | {
            "smoothed_attacked_accuracy": int(holds.sum()) / count,
            "effort": self.effort,
            "attack": {"steps": steps, "copies": copies, "tried": int(self.attacked.sum())},
            "broken": self.broken.tolist(),
            "warnings": [*record["warnings"], *self.warnings],
        }


def audit_smoothed(
    model: nn.Module,
    split: Split,
    certificate: SmoothedCertificate,
    effort: Effort,
    *,
    resume: Path | None = None,
) -> SmoothedAudit:
    """Attack the right answers of ``split`` that are not certified, and some that are."""
    threat, alpha, labels = certificate.threat, certificate.alpha, certificate.labels
    steps, copies, checked = PLANS[effort]
    chosen = (certificate.predictions == labels) & ~certificate.certified
    # The certificates with the smallest share of the votes are the likeliest to be false.
    weakest = (certificate.votes / certificate.draws).argsort(stable=True)
    chosen[weakest[certificate.certified[weakest]][:checked]] = True
    voter = Voter(model, split, threat, certificate.sigma, certificate.seed)
    attack = SmoothAdv(sigma=certificate.sigma, steps=steps, copies=copies)
    saved = Saved(resume, digest([certificate.record(), effort]))
    # For each example, whether it was tried, and whether it broke.
    state = saved.read(np.zeros((len(split), 2), np.int32))
    left = np.flatnonzero(chosen.numpy() & (state[:, 0] == 0))

    def work(part: slice) -> tuple[Array, Array]:
        rows = left[part]
        inputs, own = split.batch(torch.from_numpy(rows))
        inputs = inputs.to(voter.device)
        seed = int(np.random.default_rng([certificate.seed, rows[0]]).integers(2**63))
        with judging(model):
            found = propose(attack, model, inputs, own, threat, Generator().manual_seed(seed))
        # Processes share the votes, so they must vote on the very same points.
        points = on_main(lambda: replay(found, inputs, threat, inputs.dtype).points.cpu())
        inside = (distances(points, inputs.cpu(), threat) <= threat.radius).numpy()
        return rows, inside & _outvoted(voter, Split(points, own.cpu()), rows, alpha)

    size = math.ceil(voter.blocks_per_batch * BLOCK / copies)
    total = int(chosen.sum())
    with (
        progress("Attacking the vote", total, total - len(left)) as advance,
        saved.keeping(state) as save,
    ):
        for rows, broke in in_smaller_batches(work, len(left), size):
            state[rows] = np.stack([np.ones_like(broke), broke], 1)
            advance(len(rows))
            save()
    broken = torch.from_numpy(state[:, 1] == 1)
    return SmoothedAudit(certificate, effort, chosen, broken, _conflicts(certificate, broken))


def _outvoted(voter: Voter, points: Split, places: Array, alpha: float) -> Array:
    """Tell, from draws that the attack never saw, where a rival beats the label."""

    def contest(rows: Array, counts: Array) -> tuple[Array, Array]:
        is_label = np.arange(voter.classes) == points.labels.numpy()[rows, None]
        own, rival = counts[is_label], np.where(is_label, 0, counts).max(1)
        return beats(rival, own, voter.classes, alpha), beats(own, rival, voter.classes, alpha)

    def done(rows: Array, counts: Array, draws: Array) -> Array:
        return np.asarray(np.logical_or(*contest(rows, counts)))

    counts, _ = voter.count(points, Purpose.CONFIRM, ANSWER_DRAWS, done, places=places)
    return contest(np.arange(len(points)), counts)[0]


def _conflicts(certificate: SmoothedCertificate, broken: Tensor) -> tuple[str, ...]:
    """A certificate or a break may each be false with probability alpha, but not many of them."""
    rows = (certificate.certified & broken).nonzero()[:, 0].tolist()
    if not rows:
        return ()
    text = (
        f"An attack broke {len(rows):,} of the smoothed certificates, first of example {rows[0]}."
    )
    if bdtrc(len(rows) - 1, len(broken), 2 * certificate.alpha) < IMPLAUSIBLE:
        raise SoundnessError(
            f"{text} Chance does not explain so many: the model's votes are not independent, or "
            "margrave has a fault. Trust none of these certificates."
        )
    return (f"{text} At alpha {certificate.alpha:g}, chance can explain that.",)
