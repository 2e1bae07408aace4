"""What an audit takes from a certificate, and whether it may."""

import torch
from torch import Tensor

from margrave.attacks.losses import margins
from margrave.auditing.runner import AttackRunner
from margrave.auditing.subject import Subject, threat_differences
from margrave.certificates.record import Certificate
from margrave.core.errors import InputError

UNNAMED = "certificate= does not name its model and examples, so the audit made it again."


def names_its_subject(certificate: Certificate) -> bool:
    """A certificate of version 1 does not, and can only be made again."""
    return bool(certificate.model_identity and certificate.examples_identity)


def check_certificate(certificate: Certificate, runner: AttackRunner) -> None:
    """Refuse a certificate that is seen to be about anything but the runner's subject."""
    if not isinstance(certificate, Certificate):
        raise InputError(f"certificate= must be a Certificate, not {type(certificate).__name__}.")
    if runner.judge.draws > 1:
        raise InputError("The model is random, so no certificate= can hold for it.")
    if certificate.model_identity and certificate.examples_identity:
        its = Subject(certificate.model_identity, certificate.examples_identity, certificate.threat)
        others = runner.subject.differences(its)
    else:
        others = threat_differences(certificate.threat, runner.threat)
    if not others and not torch.equal(certificate.labels, runner.split.labels):
        others = ["other examples (their labels differ)"]
    if not others and _answers_differ(certificate, runner):
        others = ["another model or other inputs (predictions differ)"]
    if others:
        raise InputError(
            f"certificate= is for {' and '.join(others)}. Leave it out, and the audit makes one."
        )


def claims(certificate: Certificate | None, runner: AttackRunner) -> tuple[Tensor, Tensor]:
    """Return who is certified, and the radius within which each label is said to hold."""
    if certificate is None:
        return torch.zeros_like(runner.correct), torch.zeros_like(runner.state.distances)
    radii = certificate.radii.where(certificate.predictions == certificate.labels, 0.0)
    certified = certificate.certified
    return certified, radii.maximum(certified.double() * runner.threat.radius)


def _answers_differ(certificate: Certificate, runner: AttackRunner) -> bool:
    """Tell whether the predictions of an unnamed certificate differ by more than rounding."""
    claimed = certificate.predictions
    doubtful = (claimed != runner.clean.predictions).nonzero()[:, 0]
    if names_its_subject(certificate) or not len(doubtful):
        return False
    if claimed.max() >= runner.clean.classes:
        return True

    def clearly_lost(examples: Tensor) -> list[Tensor]:
        inputs = runner.inputs(examples)
        logits = runner.guide.logits(inputs)
        slack = runner.guide.tolerance(logits, inputs.dtype)
        return [margins(logits, claimed[examples].to(inputs.device)) < -8 * slack]

    return bool(runner.by_batch(clearly_lost, doubtful)[0].any())
