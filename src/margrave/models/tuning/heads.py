"""Find the layer that gives a network's scores, and replace it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from margrave.core.evaluation import judging, placement, to_model
from margrave.layers.base import Dense
from margrave.layers.low_rank.modules import Convolution, LowRankLinear

_LAYERS = nn.Linear | Convolution | Dense | LowRankLinear


def find_head(model: nn.Module, inputs: Tensor, outputs: int) -> str | None:
    """Name the last dense layer or convolution that runs, if it is as wide as the scores."""
    called: list[str] = []
    hooks = [
        layer.register_forward_hook(partial(lambda name, *_: called.append(name), name))
        for name, layer in model.named_modules()
        if isinstance(layer, _LAYERS)
    ]
    try:
        with judging(model), torch.no_grad():
            model(to_model(inputs, model))
    finally:
        for hook in hooks:
            hook.remove()
    if not called:
        return None
    layer = model.get_submodule(called[-1])
    width = layer.out_features if isinstance(layer, Dense) else len(layer.weight)  # type: ignore[arg-type]
    # A single score stands for two classes.
    return called[-1] if max(width, 2) == outputs else None


def replace_head(model: nn.Module, name: str, classes: int) -> None:
    """Put an untrained layer of the same kind, with ``classes`` outputs, in the place ``name``."""
    old = model.get_submodule(name)
    new: nn.Module
    if isinstance(old, Dense):
        new = type(old)(old.in_features, classes)
    elif isinstance(old, Convolution):
        kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(old.kernel_size) - 1]
        new = kind(old.in_channels, classes, old.kernel_size, old.stride, old.padding, old.dilation)
    elif isinstance(old, nn.Linear | LowRankLinear):
        new = nn.Linear(old.weight.shape[1], classes)
    else:
        raise TypeError(f"{name} is no dense layer or convolution")
    device, dtype = placement(old)
    model.set_submodule(name, new.to(device, dtype).train(old.training))
