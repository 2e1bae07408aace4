"""What it takes for autograd to work, whatever mode the caller is in and the model was made in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from margrave.core.evaluation import ordinary_weights

SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Leave inference mode, whose tensors autograd refuses to save for the backward pass."""
    with torch.inference_mode(False), ordinary_weights(model):
        yield


def ordinary(tensor: Tensor) -> Tensor:
    """Return the values in a tensor that autograd may save. Call it outside inference mode."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


@contextmanager
def tolerating_writes() -> Iterator[None]:
    """Record a forward pass whose in-place writes would spoil its gradient, at a cost in memory.

    In evaluation mode Dropout returns its very input, so an in-place ReLU after it overwrites
    values that an earlier layer saved. Here every layer saves a copy.
    """
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().clone(), lambda tensor: tensor
    )
    with hooks, _SeparateViews():
        yield


class _SeparateViews(TorchFunctionMode):
    """Takes each part of a split as a view of its own, the only kind that autograd lets change."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in SPLITS or not args:
            return result
        return tuple(
            args[0].as_strided(part.shape, part.stride(), part.storage_offset()) for part in result
        )
