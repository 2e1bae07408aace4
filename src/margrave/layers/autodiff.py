"""When a hand-written backward pass must give way to ordinary operators."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from margrave.core.capturing import is_captured


def is_transformed() -> bool:
    """Tell whether torch.compile, torch.export, torch.func or forward mode is watching."""
    return (
        torch.compiler.is_compiling()
        or is_captured()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def remembered(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep the constants that ``build`` makes, so that a step neither computes nor uploads them.

    A tensor among the arguments counts by its identity. Under a transform nothing is kept,
    because its tensors mean nothing outside it.
    """
    kept = lru_cache(maxsize=256)(torch.inference_mode(False)(build))

    @wraps(build)
    def constant(*arguments: Any) -> Tensor:
        return (build if is_transformed() else kept)(*arguments)

    return constant


def is_plain_backward(gradient: Tensor) -> bool:
    """Tell whether this backward pass is neither differentiated again nor batched."""
    return not (
        torch.is_grad_enabled()
        or is_transformed()
        or torch._C._functorch.is_legacy_batchedtensor(gradient)
    )
