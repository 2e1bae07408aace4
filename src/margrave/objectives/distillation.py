"""Introspective adversarial distillation (Zhu et al., 2022, arXiv 2106.04928)."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import torch
from pydantic import BeforeValidator, NonNegativeFloat
from torch import Tensor, nn

from margrave.attacks.losses import pick
from margrave.core.errors import InputError
from margrave.core.evaluation import count_classes, evaluation_mode, placement
from margrave.core.outputs import unsquashed_logits
from margrave.core.settings import Share, checked
from margrave.objectives.adversarial import divergence
from margrave.objectives.step import TERMS, Step


def _a_model(teacher: object) -> nn.Module:
    if not isinstance(teacher, nn.Module):
        raise ValueError("it must be a model. Read a run with mg.load")
    return teacher


@TERMS.register("iad")
@checked
@dataclass(kw_only=True)
class IAD:
    """Learn from a robust ``teacher`` T, as far as T is right about the adversarial input x'.

    For a student S, the term is KL(T(x) ‖ S(x')) + (1 - α) KL(S(x) ‖ S(x')).
    The trust α is T_y(x') to the power ``beta``, and 1 for the first ``warmup`` of the run. This
    is the paper's IAD-I; it needs no ``Fit``. With ``beta=0`` it is plain robust distillation.
    """

    wants_adversary: ClassVar[bool] = True
    teacher: Annotated[nn.Module, BeforeValidator(_a_model)] = field(repr=False)
    beta: NonNegativeFloat = 0.1
    warmup: Share = 0.3

    def prepare(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        """Take a copy, so that the teacher holds still even if it is the student's own start."""
        self.teacher = deepcopy(self.teacher).to(*placement(model))
        probe = torch.zeros(2, *input_shape)
        theirs, ours = count_classes(self.teacher, probe), count_classes(model, probe)
        if theirs != ours:
            raise InputError(f"The teacher has {theirs} classes, but the student has {ours}.")

    def __call__(self, step: Step) -> Tensor:
        loss = divergence(self._teacher_logits(step.inputs), step.adversarial_logits)
        if step.progress.fraction < self.warmup or self.beta == 0:
            step.log("teacher_trust", 1.0)
            return loss.mean()
        belief = pick(self._teacher_logits(step.adversarial_inputs).log_softmax(1), step.labels)
        trust = (self.beta * belief).exp()
        step.log("teacher_trust", trust.mean())
        return (loss + (1 - trust) * divergence(step.logits, step.adversarial_logits)).mean()

    def _teacher_logits(self, inputs: Tensor) -> Tensor:
        with evaluation_mode(self.teacher), torch.no_grad():
            return unsquashed_logits(self.teacher, inputs)
