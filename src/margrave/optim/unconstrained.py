"""Momentum SGD that reports condition numbers: CondLR's plainest rival, and the base of all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from margrave.analysis.low_rank import condition_metrics, weight_layers
from margrave.core.errors import InputError
from margrave.core.precision import full_precision
from margrave.core.settings import ShareBelowOne, checked
from margrave.optim.registry import OPTIMIZERS

Group = dict[str, Any]


@OPTIMIZERS.register("unconstrained")
@checked
class UnconstrainedSGD(Optimizer):
    """Momentum SGD on every parameter. On layers of the form "uv" it is plain low-rank training.

    A subclass claims some parameters for a group of its own, and updates them in ``_constrain``.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: NonNegativeFloat = 0.1,
        momentum: ShareBelowOne = 0.3,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(
                f"{type(self).__name__} takes the model itself, not its parameters, "
                "because it needs to know which of them make up a layer."
            )
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        self._layers = weight_layers(model)
        claimed, options = self._claim(model)
        taken = set(claimed)
        groups = [
            {"params": list(claimed), "constrained": True, "steps": 0, **options},
            {"params": [each for each in model.parameters() if each not in taken]},
        ]
        super().__init__([each for each in groups if each["params"]], settings)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_layers": self._layers}

    def metrics(self) -> dict[str, float]:
        """Return the condition number of each weight matrix, and the largest."""
        return condition_metrics(self._layers)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            with torch.no_grad(), full_precision(group["params"][0].device):
                if group.get("constrained"):
                    self._constrain(group)
                    group["steps"] += 1
                else:
                    self._descend(group["params"], group)
        return loss

    def _claim(self, model: nn.Module) -> tuple[Sequence[Tensor], Group]:
        """Return the parameters that ``_constrain`` updates, and their group's own settings."""
        return [], {}

    def _configure(self, **options: Any) -> None:
        """Add settings to the claimed group, where schedulers and saved state find them."""
        self.param_groups[0].update(options)
        self.defaults.update(options)

    def _constrain(self, group: Group) -> None:
        raise NotImplementedError

    def _descend(self, parameters: Sequence[Tensor], group: Group) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if group["weight_decay"]:
                    gradient = gradient.add(parameter, alpha=group["weight_decay"])
                parameter.sub_(self._gather(parameter, gradient, group), alpha=group["lr"])

    def _gather(self, parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
        """Add a gradient to the parameter's momentum buffer, and return the buffer."""
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"].mul_(group["momentum"]).add_(gradient)


def orthonormalise(matrix: Tensor) -> Tensor:
    """Return the Q of the thin QR whose R has no negative diagonal entry."""
    q, r = torch.linalg.qr(matrix)
    # Without the signs, a small step could flip a column and make the weight jump.
    return q * torch.where(r.diagonal() < 0, -1, 1)
