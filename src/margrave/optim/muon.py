"""Muon: steps that move a matrix equally far in all its directions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.core.precision import has_bfloat16
from margrave.core.settings import ShareBelowOne, checked
from margrave.core.tensors import precise
from margrave.optim.registry import OPTIMIZERS

# A narrower matrix, such as a head for ten classes or a gain for each channel, takes Adam's steps.
NARROWEST = 16
# Each round maps a singular value s to as + bs³ + cs⁵. Five of them bring most near 1.
POLYNOMIAL, ROUNDS = (3.4445, -4.775, 2.0315), 5
# The typical size of an entry of Adam's step, over its rate. Matching it lets one rate serve both.
ADAM_SIZE = 0.2


@OPTIMIZERS.register("muon")
@checked
class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the model's matrices and kernels, and Adam for the rest.

    A matrix steps along its Nesterov momentum, with all singular values of that set near 1. Adam
    mostly moves the few strongest directions, while a network with a Lipschitz bound needs all.
    ``betas`` and ``eps`` are Adam's.

    With ``keep_norm``, each of those matrices keeps its Frobenius norm. That suits a loss that
    ignores a layer's scale, as CRM does: there a layer may shrink until the steps drown it.

    Unlike ``torch.optim.Muon``, it takes a whole model, kernels and biases included, and it
    uses bfloat16 only on a device that has it.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: PositiveFloat = 0.01,
        momentum: ShareBelowOne = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: PositiveFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.0,
        keep_norm: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError("Muon takes the model itself, not its parameters.")
        super().__init__(model.parameters(), lr, betas, eps, weight_decay, fused=True)
        for options in (self.defaults, *self.param_groups):
            options.update(momentum=momentum, keep_norm=keep_norm)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        hidden = {}
        try:
            for group in self.param_groups:
                for weight in filter(_takes_muon, group["params"]):
                    self._move(weight, group)
                    # Adam passes over a parameter that has no gradient.
                    hidden[weight], weight.grad = weight.grad, None
            super().step()
        finally:
            for weight, gradient in hidden.items():
                weight.grad = gradient
        return loss

    def _move(self, weight: Tensor, group: dict[str, Any]) -> None:
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        if not state:
            # Adam refuses to load a state that has no count of steps.
            state.update(step=torch.zeros(()), mean=torch.zeros_like(weight))
        state["mean"].lerp_(gradient, 1 - group["momentum"])
        direction = polar_factor(gradient.lerp(state["mean"], group["momentum"]).flatten(1))
        rate = group["lr"] * ADAM_SIZE * math.sqrt(max(direction.shape))
        before = weight.norm() if group["keep_norm"] else None
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(direction.reshape(weight.shape), alpha=-rate)
        if before is not None:
            # A matrix that starts at 0 has no size to keep until it has moved.
            weight.mul_((before / weight.norm()).where(before > 0, 1.0))


def _takes_muon(weight: Tensor) -> bool:
    if weight.grad is None or weight.grad.is_sparse or weight.ndim < 2:
        return False
    return min(len(weight), math.prod(weight.shape[1:])) >= NARROWEST


def polar_factor(matrix: Tensor) -> Tensor:
    """Return roughly ``UVᵀ`` for the matrix ``USVᵀ``, by Newton-Schulz rounds.

    Its singular values are off by up to a third, so it suits steps and never weights.
    """
    if len(matrix) > matrix.shape[1]:
        return polar_factor(matrix.T).T
    rows = precise(matrix)
    rows = rows / rows.norm().clamp(min=torch.finfo(rows.dtype).tiny)
    if matrix.dtype != torch.float64 and has_bfloat16(matrix.device):
        rows = rows.bfloat16()
    rows, (a, b, c) = rows.contiguous(), POLYNOMIAL
    for _ in range(ROUNDS):
        gram = rows @ rows.T
        rows = torch.addmm(rows, torch.addmm(gram, gram, gram, beta=b, alpha=c), rows, beta=a)
    return rows.to(matrix.dtype)
