"""Where to compute."""

import torch

from margrave.core import collectives
from margrave.core.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device or, with no name, this process's GPU if it has one."""
    collectives.join()
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"The device {name!r} is not available here. Use cpu or a CUDA GPU.")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
