"""The audit: prove what can be proved, attack the rest, and check that the attacks worked."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, cast

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from margrave.attacks.base import Attack
from margrave.attacks.gradients import differentiable
from margrave.auditing import probes
from margrave.auditing.attacking import run_attacks, tallies
from margrave.auditing.checkpoint import Checkpoint
from margrave.auditing.checks import Check, masking_checks
from margrave.auditing.claims import UNNAMED, check_certificate, claims, names_its_subject
from margrave.auditing.examples import exhibits
from margrave.auditing.inspection import Traits
from margrave.auditing.plan import scout
from margrave.auditing.preparation import prepare
from margrave.auditing.record import Audit
from margrave.auditing.runner import AttackRunner
from margrave.auditing.soundness import SoundnessCheck, attack_certified
from margrave.auditing.subject import Subject
from margrave.certificates.prove import prove
from margrave.certificates.record import Certificate
from margrave.certificates.schedule import Schedule, steps_for
from margrave.core.baselines import baseline_warnings
from margrave.core.collectives import gather, join
from margrave.core.errors import InputError, UnboundedError
from margrave.core.evaluation import judging
from margrave.core.settings import checked_value
from margrave.data.seen import seen_warnings
from margrave.data.split import as_split
from margrave.threats.threat import Effort, Threat, check_effort


def audit(
    model: nn.Module,
    examples: Any,
    threat: Threat,
    *,
    effort: Effort = "default",
    seed: int = 0,
    certificate: Certificate | None = None,
    batch_size: int | None = None,
    resume: str | PathLike[str] | None = None,
    attacks: Sequence[Attack] = (),
) -> Audit:
    """Certify and attack ``examples``, and check the model for masked gradients.

    A ``certificate`` for the same model, examples and threat spares making one; any other is
    refused. ``batch_size`` follows the model's memory by default, and is halved when memory runs
    out. ``resume`` names a file that holds the progress while the audit runs, and from which it
    goes on after an interruption. Your own ``attacks`` meet every example that survives the
    effort's plan, and their points are rechecked like any other.

    Raises SoundnessError if an attack changes an answer inside its certified radius.
    """
    check_effort(effort)
    seed = checked_value("seed", seed, NonNegativeInt)
    batch_size = checked_value("batch_size", batch_size, PositiveInt | None)
    if not isinstance(model, nn.Module) or not isinstance(threat, Threat):
        raise InputError("audit takes a torch.nn.Module, examples and a Threat, in this order.")
    join()
    with differentiable(model), judging(model):
        split = as_split(examples)
        runner, traits = prepare(model, split, threat, effort, seed, batch_size, attacks)
        subject = Subject.of(model, split, threat)
        if certificate is not None:
            check_certificate(certificate, subject, runner)
        if resume is None:
            return _Cascade(model, runner, traits, effort, subject).run(certificate)
        checkpoint = Checkpoint(Path(resume), model, runner, subject, effort)
        checkpoint.load()
        with checkpoint.keeping():
            cascade = _Cascade(model, runner, traits, effort, subject, checkpoint)
            return cascade.run(certificate or checkpoint.certificate)


@dataclass
class _Scouting:
    """The audit's own short attack, as a step of the schedule. Its breaks count in the audit."""

    runner: AttackRunner

    def run(self, schedule: Schedule) -> None:
        schedule.give_up(scout(self.runner, schedule.certificate.certified))


@dataclass
class _Cascade:
    model: nn.Module
    runner: AttackRunner
    traits: Traits
    effort: Effort
    subject: Subject
    checkpoint: Checkpoint | None = None

    def run(self, certificate: Certificate | None) -> Audit:
        runner, warnings = self.runner, list[str]()
        if not self.traits.random and not (certificate and names_its_subject(certificate)):
            unnamed, certificate = certificate, None
            try:
                certificate = self._certify(unnamed)
                warnings += [UNNAMED] if unnamed else []
            except UnboundedError as refusal:
                warnings.append(f"Nothing is certified. {refusal}")
        if self.checkpoint is not None:
            self.checkpoint.certificate = certificate
        certified, proved = claims(certificate, runner)
        self._check_breaks_against(proved)

        escalated = runner.threat.radius > 0 and run_attacks(
            runner, self.traits, self.effort, certified, proved, certificate
        )
        if certificate is not None:
            attack_certified(runner, certified, proved)
            warnings += certificate.warnings

        state, split, checks = runner.state, runner.split, self._checks(certified)
        flags = [str(check) for check in checks if check.flagged]
        warnings += self._caveats(certified, checks)
        return Audit(
            threat=runner.threat,
            effort=self.effort,
            seed=runner.seed,
            escalated=escalated,
            labels=split.labels,
            correct=runner.correct,
            certified=certified & ~state.broken,
            broken=state.broken,
            adversarial=state.points.only(state.broken).whole_if_small(),  # type: ignore[arg-type]
            certificate=certificate,
            checks=checks,
            attacks=tallies(runner),
            warnings=list(dict.fromkeys(flags + warnings)),
            classes=split.classes,
            curve=probes.accuracy_curve(runner, proved),
            exhibits=exhibits(runner),
            model_identity=self.subject.model,
            examples_identity=self.subject.examples,
        )

    def _certify(self, like: Certificate | None) -> Certificate:
        """Make a certificate, at the effort and level of ``like`` if that is given."""
        runner, effort = self.runner, cast(Effort, like.effort) if like else self.effort
        return prove(
            self.model,
            runner.split,
            runner.threat,
            steps_for(effort, _Scouting(runner)),
            effort=effort,
            level=like.level if like else 1,
            identities=(self.subject.model, self.subject.examples),
        )

    def _caveats(self, certified: Tensor, checks: list[Check]) -> list[str]:
        runner, split = self.runner, self.runner.split
        caveats = [*self.traits.guesses, *seen_warnings(self.model, split)]
        caveats += baseline_warnings(split.labels, runner.clean.predictions, split.classes)
        if rounded := int((certified & runner.state.broken).sum()):
            caveats.append(
                f"{rounded} examples are proved in exact arithmetic but broken by the rounding of "
                f"{runner.judge.dtype}. They count as broken."
            )
        if runner.threat.radius and probes.HUGE not in runner.state.stages:
            caveats.append(f"Most checks for gradient masking cannot run at {runner.threat}.")
        lack = next(filter(None, gather(runner.guide.lack)), None)
        if lack and not any(check.flagged and check.name == "zero gradient" for check in checks):
            caveats.append(f"Some attacks had no gradient to follow, so they were weak. {lack}")
        return caveats

    def _check_breaks_against(self, proved: Tensor) -> None:
        runner, state = self.runner, self.runner.state
        runner.on_break = SoundnessCheck(self.model, runner.split, runner.threat, proved)
        for example in (state.broken & (state.distances < proved)).nonzero():
            runner.on_break(int(example), state.points[example][0])

    def _checks(self, certified: Tensor) -> list[Check]:
        return masking_checks(self.runner, self.traits, certified)
