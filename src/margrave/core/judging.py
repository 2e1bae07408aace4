"""Run a user's model and leave it as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from margrave.core.caching import constant_weights
from margrave.core.devices import own_random_state
from margrave.core.errors import InputError
from margrave.core.precision import full_precision, ieee_float32


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Return the device and float type of the model's weights; no type if it has none."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), None


def broken_weight(model: nn.Module) -> str | None:
    """Name a weight that is not finite. A buffer may hold infinite limits on purpose."""
    for name, values in chain(model.named_parameters(), model.named_buffers()):
        if (~values.isfinite() if isinstance(values, nn.Parameter) else values.isnan()).any():
            return name
    return None


def to_model(inputs: Tensor, model: nn.Module) -> Tensor:
    device, dtype = placement(model)
    return inputs.to(device=device, dtype=dtype)


def logits_of(model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return ``(batch, classes)`` logits. A single logit s stands for the pair (0, s)."""
    logits = model(inputs.clone())  # A model may work in place.
    if not isinstance(logits, Tensor) or logits.ndim not in (1, 2) or len(logits) != len(inputs):
        got = (
            f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        )
        raise InputError(f"The model must return one row of logits per input, but gave {got}.")
    if logits.ndim == 1 or logits.shape[1] == 1:
        return nn.functional.pad(logits.reshape(-1, 1), (1, 0))
    return logits


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """Try the model on two inputs, so that a wrong input shape is a clear error."""
    with judging(model), torch.no_grad():
        try:
            return logits_of(model, to_model(inputs[:2], model)).shape[1]
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"The model cannot take inputs of shape {tuple(inputs.shape[1:])}: {error}"
            ) from error


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, then give each module back its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
    except NotImplementedError:  # A torch.export module has one mode and refuses the call.
        modes = []
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def judging(model: nn.Module) -> Iterator[None]:
    """Evaluate at full precision with constant weights; restore modes, buffers and random state."""
    device, _ = placement(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with (
            evaluation_mode(model),
            ieee_float32(),
            full_precision(device),
            own_random_state(device),
            constant_weights(),
        ):
            yield
    finally:
        for buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)
