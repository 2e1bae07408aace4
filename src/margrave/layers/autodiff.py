"""When a hand-written backward pass must give way to ordinary operators."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Tell whether torch.compile, torch.export, torch.func or forward mode is watching."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_plain_backward(gradient: Tensor) -> bool:
    """Tell whether this backward pass is neither differentiated again nor batched."""
    return not (
        torch.is_grad_enabled()
        or is_transformed()
        or torch._C._functorch.is_legacy_batchedtensor(gradient)
    )
