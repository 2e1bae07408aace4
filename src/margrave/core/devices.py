"""Where to compute, and what differs from one device to another."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from margrave.core import collectives
from margrave.core.errors import InputError, MargraveError
from margrave.core.progress import note

Result = TypeVar("Result")


def _gpu_type() -> str | None:
    """Name the kind of GPU that is present. Apple's has no float64, which our layers need."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    return None if gpu is None or gpu.type == "mps" else gpu.type


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device or, with no name, this process's GPU if it has one.

    Under torchrun, a GPU that is named without a number is the one of the local rank.
    """
    gpu = _gpu_type()
    try:
        device = torch.device(name or gpu or "cpu")
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type != "cpu":
        module = torch.get_device_module(gpu)
        if device.index is None and device.type == gpu:
            index = int(os.environ.get("LOCAL_RANK", module.current_device()))
            device = torch.device(gpu, index)
        if device.type != gpu or device.index >= module.device_count():
            raise InputError(f"The device {device} is not available here. Use cpu or a CUDA GPU.")
    collectives.join(device)
    return device


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Give back the random state of the CPU and of ``device`` afterwards."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def seed_model(device: torch.device, seed: int) -> None:
    """Fix a random model's draws. Call it inside ``own_random_state``."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def together_on_the_cpu(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Lend tensors to the CPU, to be changed in place, for one download and one upload in all."""
    if all(each.is_cpu for each in tensors):
        yield tensors
        return
    device, sizes = tensors[0].device, [each.numel() for each in tensors]
    joined = torch.cat([each.flatten().to(device) for each in tensors]).cpu()
    yield [part.view(each.shape) for each, part in zip(tensors, joined.split(sizes), strict=True)]
    for each, part in zip(tensors, joined.to(device, non_blocking=True).split(sizes), strict=True):
        each.copy_(part.view(each.shape))


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise the error on any device. The CPU's allocator raises a plain RuntimeError."""
    signs = ("DefaultCPUAllocator", "out of memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def in_smaller_batches(
    work: Callable[[slice], Result],
    count: int,
    size: int,
    *,
    on_halving: Callable[[int], None] = lambda size: None,
) -> Iterator[Result]:
    """Yield ``work(part)`` for the slices of ``size`` that cover ``count`` examples, in order.

    When memory runs out, the size is halved from there on and that part is tried again, so
    ``work`` must change nothing before it has succeeded. ``on_halving`` hears the new size.
    """
    start = 0
    while start < count:
        part = slice(start, min(start + size, count))
        try:
            result = work(part)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if part.stop - start == 1:
                raise MargraveError(
                    "Out of memory, even with one example at a time. Free some memory, or use "
                    "another device or smaller inputs."
                ) from error
            size = (part.stop - start) // 2
            note(f"Out of memory: going on with batches of {size}.")
            on_halving(size)
            continue
        yield result
        start = part.stop
