"""Full-rank training with orthonormal rows, after Li, Li and Todorovic (ICLR 2020)."""

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.core.tensors import precise
from margrave.layers.low_rank.convert import planned_ranks
from margrave.optim.registry import OPTIMIZERS
from margrave.optim.unconstrained import Group, UnconstrainedSGD, orthonormalise

CAYLEY_ITERATIONS = 4
STEPS_BETWEEN_REPAIRS = 100


@OPTIMIZERS.register("projected-sgd")
class ProjectedSGD(UnconstrainedSGD):
    """Keep ``X = Wᵀ`` orthonormal with ``X ← qf(X + a A X)``, A being the momentum as a rotation.

    Weights with more rows than columns cannot comply, and get momentum SGD.
    """

    def _claim(self, model: nn.Module) -> tuple[list[Tensor], Group]:
        layers = map(model.get_submodule, planned_ranks(model, 0))
        weights = [layer.get_parameter("weight") for layer in layers]
        wide: list[Tensor] = [each for each in weights if len(each) <= each[0].numel()]
        if not wide:
            raise InputError(
                f"{type(self).__name__} needs a dense layer or convolution, not a low-rank one, "
                "with no more outputs than inputs. The model has none."
            )
        return wide, {}

    def _constrain(self, group: Group) -> None:
        for weight in group["params"]:
            if weight.grad is None:
                continue
            x = precise(weight.flatten(1).T)
            if not self.state[weight] or group["steps"] % STEPS_BETWEEN_REPAIRS == 0:
                x = orthonormalise(x)
            buffer = self._gather(weight, -weight.grad, group)
            momentum = precise(buffer.flatten(1).T)
            half = (momentum - x @ (x.T @ momentum) / 2) @ x.T
            rotation = half - half.T
            size = (1 / (torch.linalg.matrix_norm(rotation, 1) + 1e-8)).clamp(max=group["lr"])
            tangent = rotation @ x
            moved = self._move(x, rotation, tangent, size)
            buffer.copy_(tangent.T.reshape_as(weight))
            weight.copy_(moved.T.reshape_as(weight))

    def _move(self, x: Tensor, rotation: Tensor, tangent: Tensor, size: Tensor) -> Tensor:
        return orthonormalise(x + size * tangent)


@OPTIMIZERS.register("cayley-sgd")
class CayleySGD(ProjectedSGD):
    """Move along the Cayley transform instead, by iterating ``Y ← X + (a / 2) A (X + Y)``."""

    def _move(self, x: Tensor, rotation: Tensor, tangent: Tensor, size: Tensor) -> Tensor:
        moved, half_turn = x + size * tangent, size / 2 * rotation
        for _ in range(CAYLEY_ITERATIONS):
            moved = torch.addmm(x, half_turn, x + moved)
        return moved
