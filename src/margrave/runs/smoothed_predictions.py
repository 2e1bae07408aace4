"""The smoothed classifier's answers for new inputs."""

import secrets
from collections.abc import Sequence
from typing import Any

from torch import nn

from margrave.core.collectives import on_main
from margrave.data.split import Split
from margrave.smoothing.certify import smoothed
from margrave.smoothing.settings import Smoothing
from margrave.smoothing.statistics import ABSTAIN
from margrave.threats.threat import Threat

DRAWS_FOR_A_RADIUS = 1000


def voted(
    model: nn.Module,
    split: Split,
    classes: Sequence[str] | None,
    threat: Threat,
    settings: Smoothing,
    *,
    abstain: bool,
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return a row for each input, and what is to be said of them all.

    A vote that is too close abstains. With ``abstain``, so does one not certified at the threat.
    """
    if not threat.radius and not settings.draws:
        settings = settings.model_copy(update={"draws": DRAWS_FOR_A_RADIUS})
    # Whoever knows the noise can make an input that suits it.
    seed = on_main(lambda: secrets.randbits(53)) if settings.seed is None else settings.seed
    found = smoothed(model, split, threat, settings, seed, labelled=False)
    rows = []
    columns = (found.predictions, found.certified, found.radii, found.draws)
    for label, holds, reach, draws in zip(*(each.tolist() for each in columns), strict=True):
        abstains = label == ABSTAIN or (abstain and not holds)
        answer = {"class": classes[label] if classes else str(label), "label": label}
        answer = dict.fromkeys(answer) if abstains else answer
        more = {"smoothed_radius": None if abstains else reach, "draws": draws}
        reason = f"the vote is not certified at the radius {threat.radius:g}" if abstains else None
        more["reason"] = "the vote is too close to call" if label == ABSTAIN else reason
        rows.append({**answer, "score": None, "radius": None, "abstained": abstains, **more})
    about = {"sigma": found.sigma, "alpha": found.alpha, "seed": seed}
    return rows, about | {"warnings": list(found.warnings)}
