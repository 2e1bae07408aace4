"""Certify examples: the global bound first, then local bounds on what it leaves open."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from margrave.certificates.local import LocalProver
from margrave.certificates.radii import Prover
from margrave.certificates.record import GLOBAL, UNPROVED, Certificate
from margrave.certificates.screening import quickly_broken
from margrave.core import collectives
from margrave.core.errors import InputError
from margrave.core.judging import judging
from margrave.core.progress import progress
from margrave.core.threat import Effort, Threat, check_effort, check_threat
from margrave.data.split import Split, as_split
from margrave.lipschitz.bound import Bound, bound_of


def certify(
    model: nn.Module,
    examples: Any,
    threat: Threat,
    *,
    effort: Effort = "default",
    level: int = 1,
) -> Certificate:
    """Prove which answers of ``model`` hold under ``threat``, or raise UnboundedError.

    "quick" uses the global Lipschitz bound alone; "default" and "complete" add local bounds.
    At ``level`` 1 the claim is about the stored weights in exact arithmetic. Level 2 also
    subtracts the worst rounding of the model's own float type.
    """
    return certify_unrefuted(model, as_split(examples), threat, effort=effort, level=level)


def predict(
    model: nn.Module, inputs: Tensor, threat: Threat, *, effort: Effort = "default"
) -> Certificate:
    """Certify the model's own answers: the labels of the result are its predictions."""
    split = as_split((inputs, torch.zeros(len(inputs))))
    return certify_unrefuted(model, split, threat, effort=effort, labelled=False)


def certify_unrefuted(
    model: nn.Module,
    split: Split,
    threat: Threat,
    *,
    effort: Effort = "default",
    level: int = 1,
    labelled: bool = True,
    refute: Callable[[Certificate], Tensor] | None = None,
) -> Certificate:
    """``refute`` takes the place of the quick attack that spares local bounds the broken examples.

    Every process calls it once, with the global certificate; it returns a mask of those examples.
    """
    check_effort(effort)
    if level not in (1, 2):
        raise InputError(f"level must be 1 (exact arithmetic) or 2 (as executed), not {level!r}.")
    check_threat(threat)
    for inputs, _ in split.batches(4096):
        threat.check(inputs)
    collectives.join()
    # The searches need gradients, whatever mode the caller is in.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        prover = Prover(model, split.input_shape, threat, effort, level)
        split.check_labels(prover.classes)
        certificate, finite = _globally(prover, split, effort, labelled)
        if effort == "quick" or not threat.radius:
            return certificate
        broken = refute(certificate) if refute else quickly_broken(prover, split, certificate)
        return LocalProver(prover, split, certificate).run(broken.cpu() | ~finite)


def _globally(
    prover: Prover, split: Split, effort: str, labelled: bool
) -> tuple[Certificate, Tensor]:
    """Return the global certificate, and which examples have finite logits."""
    constants, threat, size = prover.constants, prover.threat, prover.batch_size
    # Whole batches are shared out, so that rounding does not depend on the number of processes.
    starts = range(0, len(split), size)
    starts = starts[collectives.share(len(starts))]
    results = []
    with judging(prover.model), torch.no_grad(), progress("Certifying", len(starts)) as advance:
        for start in starts:
            margins = prover.margins(split.batch(slice(start, start + size))[0])
            each = prover.radii(margins, constants)
            results.append(
                (margins.predictions, each.amin(1), each <= threat.radius, margins.finite)
            )
            advance(1)
    results = [batch for part in collectives.gather(results) for batch in part]
    predictions, radii, open_classes, finite = (
        torch.cat(column) for column in zip(*results, strict=True)
    )
    labels = split.labels.cpu() if labelled else predictions
    wrong = predictions != labels
    open_classes = (open_classes | wrong[:, None]).scatter(1, labels[:, None], False)
    proved = ~wrong & (radii > threat.radius)
    bound = bound_of(prover.analysis)
    vacuous = threat.radius > 0 and float(radii.max()) <= threat.radius / 10
    certificate = Certificate(
        threat=threat,
        labels=labels,
        predictions=predictions,
        radii=radii,
        global_radii=radii,
        open_classes=open_classes,
        method=tuple(GLOBAL if each else UNPROVED for each in proved.tolist()),
        bound=bound,
        effort=effort,
        level=prover.level,
        hash=prover.captured.digest,
        vacuous=vacuous,
        warnings=(_vacuous(prover, bound, float(radii.max()), effort),) if vacuous else (),
    )
    return certificate, finite


def _vacuous(prover: Prover, bound: Bound, best: float, effort: str) -> str:
    largest = sorted(bound.ledger, key=lambda entry: -entry.norm)[:3]
    factors = ", ".join(f"{entry.layer} ({entry.norm:.3g})" for entry in largest)
    advice = ["train or fine-tune with the CRM term, or use orthogonal layers (bronet)"]
    if effort == "quick":
        advice.append('use effort "default", which adds local bounds')
    if prover.level == 2:
        advice.append("use level 1 or a float64 model")
    return (
        f"The global Lipschitz bound, {bound.value:.4g}, is true but vacuous at {prover.threat}: "
        f"its best radius is {best:.3g}. Its largest factors: {factors}. To prove more, "
        f"{'; or '.join(advice)}."
    )
