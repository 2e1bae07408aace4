"""What an audit is about, and whether a certificate or a progress file is about the same."""

from dataclasses import dataclass

from torch import nn

from margrave.core.identity import model_difference, model_identity
from margrave.data.identity import examples_identity
from margrave.data.split import Split
from margrave.threats.threat import Threat, box_name


@dataclass(frozen=True)
class Subject:
    """The identities of a model and of examples, by content, and the threat."""

    model: str
    examples: str
    threat: Threat

    @classmethod
    def of(cls, model: nn.Module, split: Split, threat: Threat) -> "Subject":
        return cls(model_identity(model, split.input_shape), examples_identity(split), threat)

    def differences(self, earlier: "Subject") -> list[str]:
        """Name what ``earlier`` is about in place of this, in words that can follow "for"."""
        found = []
        if part := model_difference(earlier.model, self.model):
            cause = "its weights differ" if part == "weights" else "its graph differs"
            found.append(f"another model ({cause})")
        if earlier.examples != self.examples:
            found.append("other examples (their inputs, labels or order differ)")
        return found + threat_differences(earlier.threat, self.threat)


def threat_differences(earlier: Threat, now: Threat) -> list[str]:
    parts = []
    if (earlier.norm, earlier.radius) != (now.norm, now.radius):
        parts.append(f"{earlier.norm} {earlier.radius!r}, not {now.norm} {now.radius!r}")
    if earlier.box != now.box:
        parts.append(f"its box differs: {box_name(earlier.box)}")
    if earlier.scale != now.scale:
        parts.append("its scale differs")
    if earlier.rules != now.rules:
        parts.append(f"its rules differ: {earlier.rules or 'none'}")
    # A threat that differs in a field not named above is another threat too.
    return [f"another threat ({'; '.join(parts) or earlier})"] if earlier != now else []
