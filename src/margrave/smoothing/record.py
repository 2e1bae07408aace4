"""What votes showed about a set of examples. It is no proof, and is never added to one."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from margrave.core.figures import percent
from margrave.threats.threat import Threat

VERSION = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SmoothedCertificate:
    """Where ``certified``, the smoothed classifier answers the label under the whole threat.

    For each example, the chance of a false certificate was at most ``alpha``. Nothing is claimed
    of a single pass of the model. ``predictions`` holds -1 where the vote abstains, which counts
    as an error. Of an example's ``draws``, ``votes`` went to its label. ``radii`` are in the
    threat's norm and scale: with a fixed number of draws the largest that the votes show, and
    otherwise the threat's radius or 0.
    """

    threat: Threat
    sigma: float
    alpha: float
    labels: Tensor
    predictions: Tensor
    certified: Tensor
    radii: Tensor
    votes: Tensor
    draws: Tensor
    max_draws: int
    fixed_size: bool
    seed: int
    sampler: str
    model_identity: str
    examples_identity: str
    class_names: tuple[str, ...] | None = None
    warnings: tuple[str, ...] = ()

    @property
    def clean_accuracy(self) -> float:
        return int((self.predictions == self.labels).sum()) / len(self.labels)

    @property
    def certified_accuracy(self) -> float:
        return int(self.certified.sum()) / len(self.labels)

    @property
    def mean_draws(self) -> float:
        return int(self.draws.sum()) / len(self.labels)

    def __repr__(self) -> str:
        return (
            f"SmoothedCertificate({len(self.labels)} examples at {self.threat}, "
            f"sigma {self.sigma:g}: clean {percent(self.clean_accuracy)}, "
            f"certified {percent(self.certified_accuracy, 'down')}, {confidence(self.alpha)})"
        )

    def record(self) -> dict[str, Any]:
        """Return everything as JSON values. No accuracy has the key of a proof's."""
        plain = ("sigma", "alpha", "max_draws", "fixed_size", "seed", "sampler")
        return {
            "version": VERSION,
            "examples": len(self.labels),
            "smoothed_clean_accuracy": self.clean_accuracy,
            "smoothed_certified_accuracy": self.certified_accuracy,
            "mean_draws": self.mean_draws,
            "threat": self.threat.record(),
            **{name: getattr(self, name) for name in plain},
            "model_identity": self.model_identity,
            "examples_identity": self.examples_identity,
            "class_names": self.class_names and list(self.class_names),
            "warnings": list(self.warnings),
            "labels": self.labels.tolist(),
            "predictions": self.predictions.tolist(),
            "smoothed_certified": self.certified.tolist(),
            "smoothed_radii": self.radii.tolist(),
            "votes": self.votes.tolist(),
            "draws": self.draws.tolist(),
        }


def confidence(alpha: float) -> str:
    """Say what alpha means, in the words that every output uses.

    >>> confidence(0.001)
    'with confidence 99.9% for each example'
    """
    share = percent(1 - alpha, "down", 12).removesuffix("%").rstrip("0").rstrip(".")
    return f"with confidence {share}% for each example"
