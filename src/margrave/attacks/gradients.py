"""What it takes for autograd to work, whatever mode the caller is in and the model was made in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Leave inference mode, and lend the model ordinary copies of tensors that were made in it.

    Autograd refuses to save an inference tensor for the backward pass.
    """
    lent: list[tuple[Any, str, Tensor]] = [
        (store, name, tensor)
        for module in model.modules()
        for store in (module._parameters, module._buffers, vars(module))
        for name, tensor in store.items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and tensor.is_inference()
    ]
    with torch.inference_mode(False):
        # By identity, so that tied weights stay tied.
        copies = {id(tensor): _copy(tensor) for _, _, tensor in lent}
        try:
            for store, name, tensor in lent:
                store[name] = copies[id(tensor)]
            yield
        finally:
            for store, name, tensor in lent:
                store[name] = tensor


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


def _copy(tensor: Tensor) -> Tensor:
    values = ordinary(tensor)
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values
