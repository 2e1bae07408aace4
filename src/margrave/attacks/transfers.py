"""Ways to keep a GPU from waiting for the host within a step of an attack."""

import torch
from torch import Tensor

from margrave.core.tensors import per_example


def copy_rows(target: Tensor, source: Tensor, chosen: Tensor, rows: Tensor | None = None) -> None:
    """Copy the ``chosen`` rows of ``source`` to their places ``rows`` in ``target``.

    A CPU is fastest when it copies only those. A GPU would have to wait to learn which they are.
    """
    if target.is_cpu:
        if len(picked := chosen.nonzero()[:, 0]):
            places = picked if rows is None else rows[picked]
            target.index_copy_(0, places, source.index_select(0, picked))
    elif rows is None:
        target.copy_(source.where(per_example(chosen, source), target))
    else:
        before = target.index_select(0, rows)
        target.index_copy_(0, rows, source.where(per_example(chosen, source), before))


def uploaded(device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Send tensors from the CPU to ``device`` in one transfer."""
    if device.type == "cpu":
        return tensors
    # Only float64 holds every index exactly.
    dtype = torch.float32 if all(each.dtype == torch.float32 for each in tensors) else torch.float64
    packed = torch.cat([each.flatten().to(dtype) for each in tensors]).to(device)
    parts = packed.split([each.numel() for each in tensors])
    return tuple(
        part.view(each.shape).to(each.dtype) for part, each in zip(parts, tensors, strict=True)
    )
