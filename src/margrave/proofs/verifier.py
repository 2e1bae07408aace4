"""What every verifier is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.domain import Domain
from margrave.proofs.placing import CPU
from margrave.proofs.property import Property


@dataclass(frozen=True)
class Query:
    """Do the ``wanted`` ``(examples, clauses)`` of ``property`` hold on all of ``domain``?

    ``bounds`` holds the graph and what is known of it. A search may run on ``device``, but only
    float64 on the CPU proves anything.
    """

    bounds: IntermediateBounds
    domain: Domain
    property: Property
    wanted: Tensor
    device: torch.device = CPU


@dataclass(frozen=True)
class Verdicts:
    """Each clause is proved, or has a counterexample, or is open.

    ``lower`` is ``(examples, clauses)``, and bounds the clause's largest atom from below.
    ``counterexamples`` maps (example, clause) to a point of the domain where the clause fails.
    """

    lower: Tensor
    counterexamples: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    @property
    def proved(self) -> Tensor:
        return self.lower > 0


class Verifier(Protocol):
    """``name`` is what ``Certificate.method`` says of the examples that it proves."""

    name: ClassVar[str]

    def verify(self, query: Query) -> Verdicts: ...
