"""Each example's largest provable radius, whatever the radius of the threat."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from margrave.certificates.brackets import Brackets
from margrave.certificates.record import UNPROVED
from margrave.certificates.schedule import STAGES, Schedule, Stage
from margrave.core import collectives
from margrave.core.devices import in_smaller_batches
from margrave.core.errors import InputError
from margrave.core.evaluation import judging
from margrave.core.progress import progress
from margrave.proofs.domain import Domain
from margrave.proofs.interval import IntervalBounds
from margrave.proofs.property import Property
from margrave.threats.threat import Threat

PILOT, MOST_TRIALS = 8, 48
# A trial on this many entries of nodes takes hardly longer than one on a single example, so a small
# network gets a larger pilot.
FREE_ENTRIES = 2**16
# The first trial lies this far above the guess: a failure costs less than a proof, and says more.
FROM_ABOVE = 1.04


def check_searchable(threat: Threat) -> None:
    if threat.swaps:
        raise InputError(
            "A search measures radii, and a change of category has none. "
            "Leave out the search, or set threat.categories=0."
        )


class Found(NamedTuple):
    """Some examples' radii, and the classes that are proved to lose at the threat's radius.

    ``winners`` number the stage that gave each radius, or are -1 for the global bound.
    ``closers`` number the last stage that proved more of any class, or are -1 if none did.
    """

    examples: Tensor
    radii: Tensor
    closed: Tensor
    winners: Tensor
    closers: Tensor


class RadiusSearch:
    """The last step of a schedule. It raises each radius to the largest that a verifier proves.

    Every verifier first searches on a few examples, the pilot. Those that gave one of them its
    largest radius then search on all the others, and begin where the pilot suggests.
    """

    def run(self, schedule: Schedule) -> None:
        starts = schedule.certificate.global_radii
        schedule.certificate = replace(schedule.certificate, radii=starts.clone(), search=True)
        order = starts.argsort(stable=True)
        # A tie has no radius, and an infinite one cannot grow.
        if not len(order := order[((starts > 0) & starts.isfinite())[order]]):
            return
        entries = sum(node.size for node in schedule.prover.graph.nodes)
        # The costly verifiers of the complete effort work on one example after another.
        free = 0 if schedule.certificate.effort == "complete" else FREE_ENTRIES // entries
        count = max(PILOT, min(free, schedule.batch_size))
        pilot = order[((torch.arange(count) + 0.5) * len(order) / count).long().unique()]
        stages, rest = _stages(schedule), order[~torch.isin(order, pilot)]
        with torch.no_grad(), progress("Searching for radii", len(order)) as advance:
            winners = _search(schedule, stages, [pilot], starts, advance)
            wins = Counter(winners[winners >= 0].tolist())
            stages = [stages[number] for number, _ in wins.most_common()] or stages
            guesses = FROM_ABOVE * _trend(starts, pilot, schedule.certificate.radii[pilot])
            if len(rest):
                _search(schedule, stages, rest.split(schedule.batch_size), guesses, advance)


def _stages(schedule: Schedule) -> list[Stage]:
    """List the effort's stages, but for those that are too costly to be given every example."""
    stages = [
        stage
        for stage in STAGES[schedule.certificate.effort]  # type: ignore[index]
        if stage.most is None and (not stage.closest or stage.shape in ("any", schedule.shape))
    ]
    # A stage for what the global bound nearly proves is wasted where linear bounds go further.
    stages.sort(key=lambda stage: (bool(stage.closest), stage.near))
    return [Stage(IntervalBounds()), *stages]


def _trend(starts: Tensor, pilot: Tensor, found: Tensor) -> Tensor:
    """Guess every radius from the global one, by the power law that fits the pilot best."""
    x, y = starts[pilot].log(), found.log()
    power = ((x - x.mean()) @ (y - y.mean()) / (x - x.mean()).square().sum()).nan_to_num(1.0)
    return (y.mean() + power.clamp(0, 1.5) * (starts.log() - x.mean())).exp()


def _beyond_the_box(threat: Threat, inputs: Tensor) -> Tensor:
    """Return the radius from which a ball holds the whole box, so that no trial need go further."""
    low, high = threat.limits(inputs)
    far = (inputs - low).maximum(high - inputs).where(threat.units(inputs) > 0, 0)
    return threat.size(far).clamp(max=1e30)


def _search(
    schedule: Schedule,
    stages: Sequence[Stage],
    batches: Sequence[Tensor],
    guesses: Tensor,
    advance: Callable[[float], None],
) -> Tensor:
    """Share the batches among the processes, record what they prove, and return the winners."""

    def parts(batch: Tensor) -> Iterator[Found]:
        return in_smaller_batches(
            lambda part: _Batch(schedule, batch[part]).searched(stages, guesses[batch[part]]),
            len(batch),
            schedule.fitting,
            on_halving=partial(setattr, schedule, "fitting"),
        )

    mine, ranks = list[Found](), collectives.world_size()
    for batch in batches[collectives.rank() :: ranks]:
        mine += parts(batch)
        advance(len(batch) * ranks)
    everything = [found for part in collectives.gather(mine) for found in part]
    certificate = schedule.certificate
    for examples, radii, closed, _, closers in everything:
        certificate.radii[examples] = radii.maximum(certificate.radii[examples])
        correct = (certificate.predictions == certificate.labels)[examples]
        schedule.open_classes[examples] &= ~(closed & correct[:, None])
        proved = correct & ~schedule.open_classes[examples].any(1) & (closers >= 0)
        for example, closer in zip(*(x[proved].tolist() for x in (examples, closers)), strict=True):
            if schedule.method[example] == UNPROVED:
                schedule.method[example] = stages[closer].verifier.name
    return torch.cat([found.winners for found in everything])


class _Batch:
    """Examples under search. Within its ``reach``, each class is proved to lose to the answer."""

    def __init__(self, schedule: Schedule, examples: Tensor) -> None:
        prover = schedule.prover
        self.schedule, self.examples, self.inputs = schedule, examples, schedule.inputs(examples)
        with judging(prover.model):
            self.margins = prover.margins(self.inputs)
        self.reach = prover.radii(self.margins, prover.constants)
        # Rounding in another batch may tip an answer. The certificate speaks of its own one.
        self.reach[self.margins.predictions != schedule.certificate.predictions[examples]] = 0

    def searched(self, stages: Sequence[Stage], guesses: Tensor) -> Found:
        threat, winners = self.schedule.threat, torch.full_like(self.examples, -1)
        starts, ceilings = self.reach.amin(1), _beyond_the_box(threat, self.inputs.double())
        closers = winners.clone()
        for number, stage in enumerate(stages):
            before, earlier = self.reach.amin(1), self.reach.clone()
            firsts, tops = before if number else guesses, ceilings.where(before > 0, 0)
            if stage.near:  # It gets the examples that a plain call at their radius would give it.
                near = starts >= self.schedule.near_share * before
                self._class_by_class(stage, firsts, tops.where(near, 0))
            else:
                self._bracket(stage, torch.ones_like(self.reach).bool(), firsts, tops)
            winners[self.reach.amin(1) > before] = number
            closers[(self.reach > earlier).any(1)] = number
        closed = self.reach >= threat.radius if threat.kind.whole else self.reach > threat.radius
        return Found(self.examples, self.reach.amin(1), closed & (self.reach > 0), winners, closers)

    def _class_by_class(self, stage: Stage, guesses: Tensor, ceilings: Tensor) -> None:
        """Search on the nearest class alone. The others then mostly need one short trial each.

        This suits a verifier whose work is all in the ascent that it makes for each class.
        """
        while (self.reach.amin(1) < ceilings).any():
            nearest = self.reach.argmin(1, keepdim=True)
            classes = torch.zeros_like(self.reach).bool().scatter_(1, nearest, True)
            self._bracket(stage, classes, guesses, ceilings)
            ceilings = ceilings.minimum(self.reach.gather(1, nearest)[:, 0])
            guesses = 2 * ceilings

    def _bracket(self, stage: Stage, classes: Tensor, guesses: Tensor, ceilings: Tensor) -> None:
        low = self.reach.where(classes, math.inf).amin(1)
        whole = self.schedule.threat.kind.whole
        brackets = Brackets(low, guesses, ceilings, whole=whole, linear=stage.near)
        for _ in range(MOST_TRIALS):
            if not len(rows := brackets.unfinished.nonzero()[:, 0]):
                return
            radii = brackets.trials()[rows]
            brackets.record(rows, radii, *self._trial(stage, rows, radii, classes[rows]))

    def _trial(
        self, stage: Stage, rows: Tensor, radii: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Ask about ``classes`` at ``radii``. Return who was proved, and the largest losses."""
        schedule, prover, margins = self.schedule, self.schedule.prover, self.margins
        wanted = classes & ~(self.reach[rows] > radii[:, None])
        allowance = prover.allowance([sizes[rows] for sizes in margins.sizes], radii)
        robust = Property.robustness(margins.predictions[rows], prover.classes, allowance)
        domain = Domain.each_around(self.inputs[rows], schedule.threat, radii)
        verdicts = schedule.verdicts(stage.verifier, domain, robust, wanted)
        closed = wanted & verdicts.proved
        self.reach[rows] = torch.where(closed, radii[:, None], self.reach[rows])
        losses = (1 - verdicts.lower / margins.lower[rows]).nan_to_num(math.inf)
        return (closed == wanted).all(1), losses.where(wanted, 0).amax(1)
