"""Local linearity regularisation (Qin et al., 2019, arXiv 1907.02610)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from margrave.attacks.batch import ActiveBatch, ascend
from margrave.attacks.losses import Trial
from margrave.attacks.oracle import Oracle
from margrave.core.caching import constant_weights
from margrave.core.evaluation import evaluation_mode
from margrave.core.outputs import unsquashed_logits
from margrave.core.settings import checked
from margrave.objectives.step import TERMS, Step


@TERMS.register("llr")
@checked
@dataclass(kw_only=True)
class LLR:
    """Keep the cross-entropy ℓ nearly linear within the threat, so that few attack steps do.

    The term is λ g(δ) + μ |δ·∇ℓ(x)|, with the gap g(δ) = |ℓ(x + δ) - ℓ(x) - δ·∇ℓ(x)|.
    λ is ``weight`` and μ is ``slope_weight``. The term finds the δ of largest gap itself, in
    ``steps`` projected steps, so it needs no adversary. The paper pairs it with ``Fit(weight=2)``
    and a smooth activation.
    """

    weight: NonNegativeFloat = 4.0
    slope_weight: NonNegativeFloat = 1.2
    steps: PositiveInt = 10

    def __call__(self, step: Step) -> Tensor:
        def losses_of(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, step.targets, reduction="none")

        with _one_function(step.model, step.inputs), torch.enable_grad():
            inputs = step.inputs.detach().requires_grad_()
            losses = losses_of(unsquashed_logits(step.model, inputs))
            (gradient,) = torch.autograd.grad(losses.sum(), inputs, create_graph=True)

            def predicted(points: Tensor, gradient: Tensor) -> Tensor:
                return ((points - step.inputs) * gradient).flatten(1).sum(1)

            def gap(trial: Trial) -> Tensor:
                rise = losses_of(trial.logits) - losses.detach()
                return (rise - predicted(trial.points, gradient.detach())).abs()

            # The gap and its gradient vanish at the input, so the search starts elsewhere.
            region = step.threat.region(step.inputs)
            with constant_weights():
                points = ascend(
                    ActiveBatch(Oracle(step.model), region, step.labels),
                    region.random(step.generator),
                    [(gap, 2.5 / self.steps)] * self.steps,
                ).points
            linear = predicted(points, gradient)
            gaps = (losses_of(unsquashed_logits(step.model, points)) - losses - linear).abs()
        step.log("linearity_gap", gaps.mean())
        return (self.weight * gaps + self.slope_weight * linear.abs()).mean()


@contextmanager
def _one_function(model: nn.Module, inputs: Tensor) -> Iterator[None]:
    """Give every pass the clean batch's statistics and no dropout.

    Otherwise the gap would compare two different functions. Running statistics do not move.
    """
    statistics: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {
        module: []
        for module in model.modules()
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    }
    measuring = True

    def normalise(module: _BatchNorm, given: tuple[Tensor], _: Tensor) -> Tensor:
        (values,) = given
        # A queue, because one module may serve at several places in a pass.
        queue, axes = statistics[module], [0, *range(2, values.ndim)]
        queue.append(
            torch.var_mean(values, axes, correction=0, keepdim=True) if measuring else queue.pop(0)
        )
        variance, mean = queue[-1]
        values = (values - mean) * (variance + module.eps).rsqrt()
        if not module.affine:
            return values
        return torch.addcmul(module.bias.view_as(mean), values, module.weight.view_as(mean))

    with evaluation_mode(model), ExitStack() as hooks:
        for module in statistics:
            hooks.callback(module.register_forward_hook(normalise, prepend=True).remove)
        if statistics:
            model(inputs.clone())
        measuring = False
        yield
