"""Train at full size, prune to the size of a low-rank model, and train on."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.prune import L1Unstructured

from margrave.core.errors import InputError
from margrave.core.settings import ShareBelowOne, checked
from margrave.layers.low_rank.convert import planned_ranks, rank_for
from margrave.optim.condlr import factors_of
from margrave.optim.registry import OPTIMIZERS
from margrave.optim.unconstrained import Group, UnconstrainedSGD


class _Pruning(UnconstrainedSGD):
    """Chooses masks after ``prune_after`` steps, and holds what they remove at zero."""

    def _constrain(self, group: Group) -> None:
        self._descend(group["params"], group)
        if group["steps"] + 1 == group["prune_after"]:
            for parameter, mask in self._masks(group):
                self.state[parameter]["mask"] = mask.to(parameter)
        for parameter in group["params"]:
            if "mask" in self.state[parameter]:
                parameter.mul_(self.state[parameter]["mask"])

    def _masks(self, group: Group) -> list[tuple[Tensor, Tensor]]:
        raise NotImplementedError


@OPTIMIZERS.register("magnitude-pruning")
@checked
class MagnitudePruning(_Pruning):
    """Keep a dense model's largest weights: as many as the frozen low-rank model would hold."""

    def __init__(
        self,
        model: nn.Module,
        *,
        prune_after: PositiveInt,
        compression: ShareBelowOne = 0.8,
        lr: NonNegativeFloat = 0.1,
        momentum: ShareBelowOne = 0.3,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(model, lr=lr, momentum=momentum, weight_decay=weight_decay)
        self._configure(compression=compression, prune_after=prune_after)
        group = self.param_groups[0]
        ranks = planned_ranks(model, compression).values()
        group["kept"] = sum(
            rank * sum(weight.flatten(1).shape)
            for rank, weight in zip(ranks, group["params"], strict=True)
        )

    def _claim(self, model: nn.Module) -> tuple[list[Tensor], Group]:
        if not (names := planned_ranks(model, 0)):
            raise InputError("MagnitudePruning needs a dense model, with no [model.low_rank].")
        return [model.get_submodule(name).get_parameter("weight") for name in names], {}

    def _masks(self, group: Group) -> list[tuple[Tensor, Tensor]]:
        weights = group["params"]
        flat = torch.cat([each.flatten() for each in weights])
        method = L1Unstructured(max(0, len(flat) - group["kept"]))
        masks = method.compute_mask(flat, torch.ones_like(flat)).split([w.numel() for w in weights])
        return [(w, mask.view(w.shape).clone()) for w, mask in zip(weights, masks, strict=True)]


@OPTIMIZERS.register("svd-pruning")
@checked
class SVDPruning(_Pruning):
    """Train ``U diag(s) Vᵀ`` and keep the largest entries of s (Yang et al., arXiv:2004.09031).

    The loss gains ``orthogonality · (‖UᵀU − I‖² + ‖VᵀV − I‖²)`` and, until pruning,
    ``sparsity · ‖s‖₁``. The last layer, the classifier, is not pruned. Convert the model with
    ``compression=0, form="diagonal"``.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        prune_after: PositiveInt,
        compression: ShareBelowOne = 0.8,
        orthogonality: NonNegativeFloat = 0.01,
        sparsity: NonNegativeFloat = 0.001,
        lr: NonNegativeFloat = 0.1,
        momentum: ShareBelowOne = 0.3,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(model, lr=lr, momentum=momentum, weight_decay=weight_decay)
        self._configure(compression=compression, prune_after=prune_after)
        self._configure(orthogonality=orthogonality, sparsity=sparsity)

    def _claim(self, model: nn.Module) -> tuple[list[Tensor], Group]:
        return factors_of(model, "diagonal", "SVDPruning")[1], {}

    def _constrain(self, group: Group) -> None:
        for factor in group["params"]:
            if factor.grad is None:
                continue
            if factor.ndim == 2:
                excess = factor @ (factor.T @ factor) - factor
                factor.grad.add_(excess, alpha=4 * group["orthogonality"])
            elif group["steps"] < group["prune_after"]:
                factor.grad.add_(factor.sign(), alpha=group["sparsity"])
        super()._constrain(group)

    def _masks(self, group: Group) -> list[tuple[Tensor, Tensor]]:
        masks = []
        for start in range(0, len(group["params"]) - 3, 3):
            u, s, v = group["params"][start : start + 3]
            rank = min(len(s), rank_for(len(u), len(v), group["compression"]))
            masks.append((s, torch.zeros_like(s).index_fill_(0, s.abs().topk(rank).indices, 1)))
        return masks
