"""The audit: prove what can be proved, attack the rest, and check that the attacks worked."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from margrave.attacks.losses import margins
from margrave.auditing import probes
from margrave.auditing.campaign import Campaign
from margrave.auditing.checkpoint import Checkpoint, fingerprint
from margrave.auditing.checks import Check, masking_checks
from margrave.auditing.exhibits import exhibits
from margrave.auditing.inspection import Traits
from margrave.auditing.plan import ESCALATIONS, FOR_RANDOM_MODELS, PLANS, Siege, move_of, scout
from margrave.auditing.preparation import prepare
from margrave.auditing.record import Audit, Tally
from margrave.auditing.soundness import Referee, attack_certified
from margrave.auditing.state import Stage
from margrave.certificates.prove import certify_unrefuted
from margrave.certificates.record import Certificate
from margrave.core.checks import check_count
from margrave.core.collectives import join
from margrave.core.errors import InputError, UnboundedError
from margrave.core.judging import judging
from margrave.core.progress import note
from margrave.core.threat import Effort, Threat, check_effort
from margrave.data.split import as_split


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
) -> Audit:
    """Certify and attack ``examples``, and check the model for masked gradients.

    A ``certificate`` for the same model, examples and threat spares making one. ``batch_size``
    follows the model's memory by default. ``resume`` names a file that holds the progress while
    the audit runs, and from which it goes on after an interruption.

    Raises SoundnessError if an attack changes an answer inside its certified radius.
    """
    check_effort(effort)
    check_count("seed", seed)
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    if not isinstance(model, nn.Module) or not isinstance(threat, Threat):
        raise InputError("audit takes a torch.nn.Module, examples and a Threat, in this order.")
    join()
    with torch.inference_mode(False), judging(model):
        split = as_split(examples)
        campaign, traits = prepare(model, split, threat, effort, seed, batch_size)
        if certificate is not None:
            _check_certificate(certificate, campaign, traits)
        if resume is None:
            return _Cascade(model, campaign, traits, effort).run(certificate)

        settings = (threat.record(), effort, seed)
        checkpoint = Checkpoint(Path(resume), fingerprint(model, split, settings))
        campaign.state = checkpoint.load() or campaign.state
        campaign.on_wave = lambda: checkpoint.save(campaign.state)
        if certificate is None and checkpoint.certificate is not None:
            certificate = Certificate.from_record(checkpoint.certificate)
        try:
            result = _Cascade(model, campaign, traits, effort, checkpoint).run(certificate)
        except (KeyboardInterrupt, RuntimeError, MemoryError):
            checkpoint.save(campaign.state, now=True)
            raise
        checkpoint.remove()
        return result


@dataclass
class _Cascade:
    model: nn.Module
    campaign: Campaign
    traits: Traits
    effort: Effort
    checkpoint: Checkpoint | None = None

    def run(self, certificate: Certificate | None) -> Audit:
        campaign, warnings = self.campaign, list[str]()
        if certificate is None and not self.traits.random:
            try:
                certificate = self._certify()
            except UnboundedError as refusal:
                warnings.append(f"Nothing is certified. {refusal}")
        if certificate is not None and self.checkpoint is not None:
            self.checkpoint.certificate = certificate.record()
        certified, proved = _claims(certificate, campaign)
        self._appoint_referee(proved)

        escalated = False
        if campaign.threat.radius > 0:
            open_classes = None if certificate is None else certificate.open_classes
            escalated = self._attack(certified, proved, open_classes)
        if certificate is not None:
            attack_certified(campaign, certified, proved)
            warnings += certificate.warnings

        state, checks = campaign.state, self._checks(certified)
        if rounded := int((certified & state.broken).sum()):
            warnings.append(
                f"{rounded} examples are proved in exact arithmetic but broken by the rounding of "
                f"{state.points.dtype}. They count as broken."
            )
        for survivors in (~state.broken).nonzero()[:, 0].split(256):
            state.points[survivors] = campaign.inputs(survivors).cpu()
        return Audit(
            threat=campaign.threat,
            effort=self.effort,
            seed=campaign.seed,
            escalated=escalated,
            labels=campaign.split.labels,
            correct=campaign.correct,
            certified=certified & ~state.broken,
            broken=state.broken,
            adversarial=state.points,
            certificate=certificate,
            checks=checks,
            attacks=_tallies(campaign),
            warnings=[str(check) for check in checks if check.flagged] + warnings,
            classes=campaign.split.classes,
            curve=probes.accuracy_curve(campaign, proved),
            exhibits=exhibits(campaign),
        )

    def _certify(self) -> Certificate:
        campaign = self.campaign

        def refute(by_global_bound: Certificate) -> Tensor:
            """Spare the local bounds the examples that a short attack breaks."""
            if campaign.threat.radius > 0:
                scout(campaign, by_global_bound.certified)
            return campaign.state.broken.clone()

        split, threat = campaign.split, campaign.threat
        return certify_unrefuted(self.model, split, threat, effort=self.effort, refute=refute)

    def _appoint_referee(self, proved: Tensor) -> None:
        campaign, state = self.campaign, self.campaign.state
        campaign.on_break = Referee(self.model, campaign.split, campaign.threat, proved)
        for example in (state.broken & (state.distances < proved)).nonzero()[:, 0].tolist():
            campaign.on_break(example, state.points[example])

    def _attack(self, certified: Tensor, proved: Tensor, open_classes: Tensor | None) -> bool:
        """Run the effort's plan and the probes. Return whether a flag made the audit escalate."""
        campaign = self.campaign
        scout(campaign, certified)
        siege = Siege(campaign, certified, open_classes)
        for move in FOR_RANDOM_MODELS if self.traits.random else PLANS[self.effort]:
            siege.play(move)
        probes.try_weak_attacks(campaign, certified)
        probes.try_other_radii(campaign, proved)
        probes.try_a_huge_radius(campaign)
        flags = [check.name for check in self._checks(certified) if check.flagged]
        if flags and not self.traits.random:
            note(
                f"Signs of gradient masking ({', '.join(flags)}): every survivor gets every attack."
            )
            for move in ESCALATIONS[self.effort]:
                siege.finish(move)
        return bool(flags)

    def _checks(self, certified: Tensor) -> list[Check]:
        return masking_checks(self.campaign, self.traits, certified)


def _claims(certificate: Certificate | None, campaign: Campaign) -> tuple[Tensor, Tensor]:
    """Return who is certified, and the radius within which each label is said to hold."""
    if certificate is None:
        return torch.zeros_like(campaign.correct), torch.zeros_like(campaign.state.distances)
    radii = certificate.radii.where(certificate.predictions == certificate.labels, 0.0)
    certified = certificate.certified
    return certified, radii.maximum(certified.double() * campaign.threat.radius)


def _check_certificate(certificate: Certificate, campaign: Campaign, traits: Traits) -> None:
    logits = campaign.logits
    if traits.random:
        raise InputError("The model is random, so no certificate= can hold for it.")
    if certificate.threat != campaign.threat:
        raise InputError(
            f"certificate= is for the threat {certificate.threat!r}, not {campaign.threat!r}."
        )
    if not torch.equal(certificate.labels, campaign.split.labels):
        raise InputError("certificate= is for other examples: its labels differ.")
    slack = campaign.guide.tolerance(logits, campaign.state.points.dtype)
    if (
        certificate.open_classes.shape != logits.shape
        or (margins(logits, certificate.predictions) < -8 * slack).any()
    ):
        raise InputError("certificate= is for another model or other inputs: predictions differ.")


def _tallies(campaign: Campaign) -> list[Tally]:
    moves: dict[str, list[Stage]] = {}
    for name, stage in campaign.state.stages.items():
        moves.setdefault(move_of(name), []).append(stage)
    return [
        Tally(
            name,
            tried=len(torch.cat([stage.examples for stage in stages]).unique()),
            broke=sum(int(stage.broke.sum()) for stage in stages),
            forward_passes=sum(stage.forward_passes for stage in stages),
            backward_passes=sum(stage.backward_passes for stage in stages),
        )
        for name, stages in moves.items()
        if any(len(stage.examples) for stage in stages)
    ]
