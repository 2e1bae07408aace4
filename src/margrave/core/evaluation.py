"""Run a user's model and leave it as it was."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from margrave.core.caching import constant_weights
from margrave.core.devices import is_out_of_memory, own_random_state
from margrave.core.errors import InputError, MargraveError, warn
from margrave.core.outputs import forget_head, head_of
from margrave.core.outputs import logits_of as logits_of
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
        if nn.parameter.is_lazy(values):
            raise InputError(
                f"The model's {name} has no values yet, because its layer is lazy. "
                "Load the trained weights first."
            )
        is_weight, plain = isinstance(values, nn.Parameter), values.detach()
        if (~plain.isfinite() if is_weight else plain.isnan()).any():
            return name
    return None


def to_model(inputs: Tensor, model: nn.Module) -> Tensor:
    device, dtype = placement(model)
    return inputs.to(device=device, dtype=dtype)


def count_classes(model: nn.Module, inputs: Tensor) -> int:
    """Try the model on two inputs, so that a misfit is a clear error, and announce any guess."""
    inputs = to_model(inputs[:2], model)
    with judging(model), torch.no_grad(), explaining_failure(model, inputs):
        classes, head = logits_of(model, inputs).shape[1], head_of(model, inputs)
    for guess in head.warnings:
        warn(guess)
    return classes


@contextmanager
def explaining_failure(model: nn.Module, inputs: Tensor) -> Iterator[None]:
    """Turn the error of a model's first pass into its cause. Running out of memory stays that."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
        if isinstance(error, MargraveError) or is_out_of_memory(error):
            raise
        raise InputError(_cause(model, inputs, error)) from error


def _cause(model: nn.Module, inputs: Tensor, error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    if isinstance(model, torch.jit.ScriptModule):
        text = text.splitlines()[-1]  # The lines before it are a traceback.
    if re.search(r"missing \d+ required|is missing value for argument|values to unpack", text):
        return (
            f"The model needs several inputs, but margrave gives it one tensor ({text}). Wrap it "
            "in a module that takes one tensor, and splits it or supplies the other arguments."
        )
    if re.search(r"'indices' to have one of|tensors used as indices must be", text):
        return (
            "The model looks its inputs up as whole numbers, such as tokens or category codes, "
            "and those cannot be changed by a small amount. Judge the part of the model after "
            "the embedding, with the embedded vectors as inputs."
        )
    return f"The model cannot take inputs of shape {tuple(inputs.shape[1:])}: {text}"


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
def ordinary_weights(model: nn.Module) -> Iterator[None]:
    """Stand copies in for weights made under inference mode, which refuse tracing and gradients."""
    tables: list[Any] = [
        t for each in model.modules() for t in (each._parameters, each._buffers, vars(each))
    ]
    places = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and tensor.is_inference()
    ]
    copies: dict[int, Tensor] = {}
    try:
        with torch.inference_mode(False):
            for table, name, tensor in places:
                copy = tensor.detach().clone()
                if isinstance(tensor, nn.Parameter):
                    copy = nn.Parameter(copy, tensor.requires_grad)
                table[name] = copies.setdefault(id(tensor), copy)
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor


@contextmanager
def judging(model: nn.Module) -> Iterator[None]:
    """Evaluate at full precision with constant weights; restore modes, buffers and random state."""
    device, _ = placement(model)
    forget_head(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with (
            evaluation_mode(model),
            ordinary_weights(model),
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
