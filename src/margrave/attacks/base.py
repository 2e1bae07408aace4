"""What an attack is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from torch import Generator, Tensor, nn

from margrave.core.caching import constant_weights
from margrave.core.judging import evaluation_mode
from margrave.core.registry import Registry
from margrave.core.threat import Threat


@dataclass(frozen=True)
class Candidates:
    """One point per input, in the inputs' order, and the steps that each took. Not a verdict."""

    points: Tensor
    steps: Tensor


class Attack(Protocol):
    """Searches the threat's set around each input. ``generator`` is on the CPU."""

    def __call__(
        self,
        model: nn.Module,
        inputs: Tensor,
        labels: Tensor,
        threat: Threat,
        *,
        generator: Generator,
    ) -> Candidates: ...


ATTACKS: Registry[Attack] = Registry("attack", "margrave.attacks")


@contextmanager
def attacking(model: nn.Module) -> Iterator[None]:
    """Hold the model still. Batch statistics would couple the examples of a shrinking batch."""
    with evaluation_mode(model), constant_weights():
        yield
