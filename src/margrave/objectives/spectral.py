"""SpecFormer's penalty: Hu, Zheng, Wang, Leung, Wu and Xie, ECCV 2024, arXiv:2402.03317."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Generator, Tensor, nn

from margrave.core.errors import InputError
from margrave.core.precision import full_precision
from margrave.core.settings import checked
from margrave.layers.attention import Projection, find_attention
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
        weights = self.weights()
        self.heights = [len(each) for each in weights]
        count, _, columns = self._blocks(weights).shape
        strengths = [each for _, coefficients in members for each in coefficients]
        self._strengths = torch.tensor(strengths, dtype=torch.float64).view(count, 1, 1)
        self._weighted: tuple[float, Tensor] | None = None
        self.left = torch.randn(count, 1, rows, generator=random).double()
        self.right = torch.randn(count, 1, columns, generator=random).double()
        self.nudge = NUDGE * self.right

    def weights(self) -> tuple[Tensor, ...]:
        return tuple([each.weight for each in self.projections])

    def strengths(self, weight: float) -> Tensor:
        """Return ``weight`` times each block's λ."""
        if self._weighted is None or self._weighted[0] != weight:
            self._weighted = weight, (weight * self._strengths).to(self.nudge)
        return self._weighted[1]

    def _blocks(self, weights: tuple[Tensor, ...]) -> Tensor:
        joined = torch.cat(weights)
        blocks = joined.view(-1, self.rows, joined.shape[1])
        if self.cuts > 1:
            blocks = blocks.unflatten(2, (self.cuts, -1)).transpose(1, 2).flatten(0, 1)
        return blocks if blocks.dtype.itemsize >= 4 else blocks.float()

    def split(self, blocks: Tensor) -> tuple[Tensor, ...]:
        """Undo ``_blocks``."""
        if self.cuts > 1:
            blocks = blocks.unflatten(0, (-1, self.cuts)).transpose(1, 2)
        return blocks.reshape(sum(self.heights), -1).split_with_sizes(self.heights)

    def images(self, weights: tuple[Tensor, ...], advance: bool) -> Tensor:
        """Return each W v, after one more iteration if asked."""
        blocks = self._blocks(weights)
        if self.nudge.device != blocks.device or self.nudge.dtype != blocks.dtype:
            self.left, self.right = self.left.to(blocks), self.right.to(blocks)
            self.nudge, self._weighted = self.nudge.to(blocks), None
        if not advance:
            return torch.bmm(self.right, blocks.mT)
        right = torch.baddbmm(self.nudge, self.left, blocks)
        self.right = right.div_(torch.linalg.vector_norm(right, dim=2, keepdim=True))
        self.left = torch.bmm(self.right, blocks.mT)
        return self.left


class _SumOfSquares(torch.autograd.Function):
    """``t Σ λ ‖W v‖²``, which is ``t Σ λ (uᵀW v)²``, with the gradient ``2 t λ (W v) vᵀ``.

    One node in the graph, because on a small model autograd's bookkeeping outweighs the sums.
    """

    @staticmethod
    def forward(ctx: Any, stack: _Stack, advance: bool, t: float, *weights: Tensor) -> Tensor:
        images = stack.images(weights, advance)
        scaled = images * stack.strengths(t)
        ctx.saved = stack, scaled, stack.right
        return scaled.view(-1).dot(images.view(-1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stack, scaled, right = ctx.saved
        return None, None, None, *stack.split(scaled.mT * (gradient + gradient) * right)


@TERMS.register("spectral")
@checked
@dataclass(kw_only=True, eq=False)
class SpectralPenalty:
    """Penalise the largest singular values of attention's weights, found by power iteration.

    The term is ``weight · Σ_layers Σ_{M ∈ Q, K, V} λ_M Σ_heads σ̂(W_{M,h})²``.
    ``query``, ``key`` and ``value`` are the λ. ``blocks`` says what counts as one matrix: a
    "head", the whole "matrix", or the column blocks of the authors' "reference" code.
    In a loop of your own, call it on the model once for each optimizer step:

    >>> from margrave.models import vit
    >>> penalty, model = SpectralPenalty(weight=100), vit((1, 8, 8), 10, depth=1)
    >>> penalty(model).backward()
    """

    weight: NonNegativeFloat = 1.0
    query: NonNegativeFloat = 1e-5
    key: NonNegativeFloat = 1e-5
    value: NonNegativeFloat = 1e-5
    blocks: Blocks = "head"

    def __post_init__(self) -> None:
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
        if isinstance(step, Step):
            advance = advance and step.progress.first_batch
            if self._model is None:  # A step's model may be a compiled wrapper of the prepared one.
                self.prepare(step.model)
        elif step is not self._model:
            self.prepare(step)
        parts = []
        for stack in self._stacks:
            weights = stack.weights()
            device = weights[0].device
            reduced = device.type != "cpu" or torch.is_autocast_enabled("cpu")
            with full_precision(device) if reduced else nullcontext():
                parts.append(_SumOfSquares.apply(stack, advance, self.weight, *weights))
        return sum((each.to(parts[0].device) for each in parts[1:]), parts[0])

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
            shapes = [getattr(stack, side).shape for stack in self._stacks]
            if [each.shape for each in state[side]] != shapes:
                raise InputError("The penalty's saved state is for another model or other blocks.")
        for stack, *sides in zip(self._stacks, state["left"], state["right"], strict=True):
            stack.left, stack.right = (each.to(stack.left, copy=True) for each in sides)
