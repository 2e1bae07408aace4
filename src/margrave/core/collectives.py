"""Work across the processes of torchrun. With one process, every call is trivial."""

import atexit
import os
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from margrave.core.errors import MargraveError

Value = TypeVar("Value")


def join(device: torch.device | None = None) -> None:
    """Join the process group that torchrun describes in the environment, if there is one.

    Work on the CPU never touches a GPU. With no ``device``, either may be used.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        on_cuda = device.type == "cuda" if device else torch.cuda.is_available()
        if on_cuda and device:
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo")
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def share(count: int) -> slice:
    """Return this process's part of ``count`` items. The parts cover each item once, in order."""
    return slice(count * rank() // world_size(), count * (rank() + 1) // world_size())


def gather(value: Value) -> list[Value]:
    """Return every process's ``value``, in rank order, on all processes."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_main(work: Callable[[], Value]) -> Value:
    """Do ``work`` in the main process alone, and give every process its result or its error."""
    outcome: object
    try:
        outcome = work() if is_main() else None
    except MargraveError as error:
        if world_size() == 1:
            raise
        outcome = error
    # Not a broadcast: with gloo, a sender can wait on and on for a process that has died.
    outcome = gather(outcome)[0]
    if isinstance(outcome, MargraveError):
        raise outcome
    return cast(Value, outcome)


def total(tensor: Tensor) -> Tensor:
    """Sum ``tensor`` over the processes. Gradients are summed likewise."""
    return _Total.apply(tensor) if world_size() > 1 else tensor


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        summed = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return total(gradient)
