"""Build each constrained weight once per ``with`` block, so that no cache can go stale."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from margrave.core.capturing import bound, is_traced

Weights = TypeVar("Weights")


@dataclass(frozen=True)
class _Block:
    store: dict[Hashable, Any]
    build_with_gradients: bool
    detach: bool


_block: ContextVar[_Block | None] = ContextVar("cached_weights", default=None)


def weights_for_one_step() -> AbstractContextManager[None]:
    """Share constrained weights between the passes of a training step, with their gradients."""
    return bound(_block, _Block({}, build_with_gradients=True, detach=False))


def constant_weights() -> AbstractContextManager[None]:
    """Treat constrained weights as constants, as attacks and evaluation do.

    Within a training step they are still built with gradients, for the passes that follow.
    """
    outer = _block.get() or _Block({}, build_with_gradients=False, detach=True)
    return bound(_block, _Block(outer.store, outer.build_with_gradients, detach=True))


def in_training_step() -> bool:
    return (block := _block.get()) is not None and block.build_with_gradients


def fresh_weights() -> AbstractContextManager[None]:
    """Treat constrained weights as constants, and take none from an outer block."""
    return bound(_block, _Block({}, build_with_gradients=False, detach=True))


def cached(key: Hashable, build: Callable[[], Weights]) -> Weights:
    """Return ``build()``, or inside a block what it returned the first time for ``key``."""
    if is_traced() or (block := _block.get()) is None:
        return build()
    if key not in block.store:
        with torch.set_grad_enabled(block.build_with_gradients):
            block.store[key] = build()
    weights = block.store[key]
    return tree_map_only(Tensor, Tensor.detach, weights) if block.detach else weights
