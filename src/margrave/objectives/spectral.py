"""SpecFormer's penalty: Hu, Zheng, Wang, Leung, Wu and Xie, ECCV 2024, arXiv:2402.03317."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Generator, Tensor, nn

from margrave.core.errors import InputError, unknown
from margrave.core.judging import full_precision
from margrave.layers.attention.layouts import Projection, find_attention
from margrave.objectives.step import TERMS, Step

Blocks = Literal["head", "matrix", "reference"]

WARM_UP_ITERATIONS = 15
# The size of a fixed random vector added to each Wᵀu. It restarts an iteration that has hit zero.
NUDGE = 1e-15


class _Stack:
    """The blocks of one shape from all layers, with a power iteration for each.

    ``left`` is W v, which is σ̂ u: the next iteration needs only its direction.
    """

    def __init__(
        self, members: list[tuple[Projection, list[float]]], rows: int, cuts: int, random: Generator
    ) -> None:
        self.projections = [projection for projection, _ in members]
        self.rows, self.cuts = rows, cuts
        count, _, columns = self._blocks().shape
        strengths = [each for _, coefficients in members for each in coefficients]
        self.coefficients = torch.tensor(strengths, dtype=torch.float64).view(count, 1, 1)
        self.left = torch.randn(count, 1, rows, generator=random).double()
        self.right = torch.randn(count, 1, columns, generator=random).double()
        self.nudge = NUDGE * self.right

    def _blocks(self) -> Tensor:
        joined = torch.cat([each.weight for each in self.projections])
        blocks = joined.view(-1, self.rows, joined.shape[1])
        if self.cuts > 1:
            blocks = blocks.unflatten(2, (self.cuts, -1)).transpose(1, 2).flatten(0, 1)
        return blocks if blocks.dtype.itemsize >= 4 else blocks.float()

    def penalty(self, advance: bool) -> Tensor:
        """Return ``Σ λ ‖W v‖²``. With u = W v / ‖W v‖ it has the value and gradient of (uᵀW v)²."""
        blocks = self._blocks()
        if self.nudge.device != blocks.device or self.coefficients.dtype != blocks.dtype:
            self.left, self.right = self.left.to(blocks), self.right.to(blocks)
            self.coefficients, self.nudge = self.coefficients.to(blocks), self.nudge.to(blocks)
        if advance:
            right = torch.baddbmm(self.nudge, self.left, blocks.detach())
            self.right = right.div_(torch.linalg.vector_norm(right, dim=2, keepdim=True))
        left = torch.bmm(blocks, self.right.mT).mT
        if advance:
            self.left = left.detach()
        return (left.square() * self.coefficients).sum()


@TERMS.register("spectral")
@dataclass(kw_only=True, eq=False)
class SpectralPenalty:
    """``weight · Σ_layers Σ_{M ∈ Q, K, V} λ_M Σ_heads σ̂(W_{M,h})²``, by power iteration.

    ``query``, ``key`` and ``value`` are the λ. ``blocks`` says what counts as one matrix: a
    "head", the whole "matrix", or the column blocks of the authors' "reference" code.
    In a loop of your own, call it on the model once for each optimizer step:

    >>> penalty = SpectralPenalty(weight=100)
    >>> loss = cross_entropy(model(inputs), labels) + penalty(model)
    """

    weight: float = 1.0
    query: float = 1e-5
    key: float = 1e-5
    value: float = 1e-5
    blocks: Blocks = "head"

    def __post_init__(self) -> None:
        for name in ("weight", "query", "key", "value"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be finite and 0 or more, not {getattr(self, name)}.")
        if self.blocks not in ("head", "matrix", "reference"):
            raise unknown("blocks", str(self.blocks), ("head", "matrix", "reference"))
        self._model: nn.Module | None = None
        self._stacks: list[_Stack] = []
        self._early_state: Mapping[str, Any] | None = None

    def prepare(self, model: nn.Module, input_shape: tuple[int, ...] | None = None) -> None:
        """Find the model's attention and warm up the iteration. The first call does it too."""
        strengths = {"q": self.query, "k": self.key, "v": self.value}
        groups = defaultdict(list)
        for attention in find_attention(model):
            for projection in attention.projections:
                weight, roles = projection.weight, projection.roles
                heads = len(weight) // len(roles) // attention.head_width
                rows = attention.head_width if self.blocks == "head" else len(weight) // len(roles)
                cuts = heads if self.blocks == "reference" else 1
                if weight.shape[1] % cuts:
                    raise InputError(
                        f'blocks="reference" cannot cut the {weight.shape[1]} columns of '
                        f"{attention.name} into {cuts} heads."
                    )
                each = 1 if self.blocks == "matrix" else heads
                coefficients = [strengths[role] for role in roles for _ in range(each)]
                groups[rows, cuts, weight.shape[1], weight.device].append(
                    (projection, coefficients)
                )
        random = Generator().manual_seed(0)
        self._model = model
        with torch.no_grad():
            self._stacks = [_Stack(members, *key[:2], random) for key, members in groups.items()]
            for _ in range(WARM_UP_ITERATIONS):
                self(model)
        if (state := self._early_state) is not None:
            self._early_state = None
            self.load_state_dict(state)

    def __call__(self, step: Step | nn.Module, *, advance: bool = True) -> Tensor:
        """Return the penalty for a training step or a model, after one more iteration.

        With ``advance=False``, and in the later batches of an accumulated step, the vectors stay.
        """
        model = step if isinstance(step, nn.Module) else step.model
        if model is not self._model:
            self.prepare(model)
        if isinstance(step, Step):
            advance = advance and step.progress.first_batch
        device = self._stacks[0].projections[0].weight.device
        with full_precision(device):
            first, *others = (stack.penalty(advance).to(device) for stack in self._stacks)
        return self.weight * sum(others, first)

    def state_dict(self) -> dict[str, Any]:
        if self._early_state is not None:
            return dict(self._early_state)
        return {
            "left": [stack.left.clone() for stack in self._stacks],
            "right": [stack.right.clone() for stack in self._stacks],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._model is None:
            self._early_state = state if state["left"] else None
            return
        for side in ("left", "right"):
            if [each.shape for each in state[side]] != [
                getattr(s, side).shape for s in self._stacks
            ]:
                raise InputError("The penalty's saved state is for another model or other blocks.")
        for stack, left, right in zip(self._stacks, state["left"], state["right"], strict=True):
            stack.left, stack.right = (
                left.to(stack.left, copy=True),
                right.to(stack.right, copy=True),
            )
