"""What an attack is."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Generator, Tensor, nn

from margrave.attacks.gradients import differentiable, ordinary
from margrave.attacks.oracle import Oracle
from margrave.core.caching import constant_weights, in_training_step
from margrave.core.errors import InputError, MargraveWarning
from margrave.core.evaluation import evaluation_mode, placement
from margrave.core.outputs import forget_head
from margrave.core.registry import Registry
from margrave.threats.additive import Region
from margrave.threats.threat import Threat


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
def attacking(
    model: nn.Module, inputs: Tensor, labels: Tensor, threat: Threat
) -> Iterator[tuple[Oracle, Region, Tensor]]:
    """Yield the oracle, the region and the labels of an attack, whatever mode the caller is in.

    The model is held still, as batch statistics would couple the examples of a shrinking batch.
    A training step keeps its autocast, and is spared the checks for which a GPU must wait.
    """
    if not inputs.is_floating_point():
        raise InputError(f"Only inputs of a float type can be attacked, not {inputs.dtype}.")
    training = in_training_step()
    precision = nullcontext() if training else torch.autocast(inputs.device.type, enabled=False)
    with differentiable(model), evaluation_mode(model), constant_weights(), precision:
        if not training:
            threat.check(inputs)
            forget_head(model)
        oracle = Oracle(model, dtype=placement(model)[1])
        yield oracle, threat.region(ordinary(inputs)), ordinary(labels).to(inputs.device).long()
    if oracle.lack or (not training and oracle.met_nan):
        warnings.warn(
            f"The attack had no gradient to follow. {oracle.lack or 'Some gradients were NaN.'} "
            "Its points may overstate the accuracy; Square and mg.audit need no gradient.",
            MargraveWarning,
            stacklevel=4,
        )
