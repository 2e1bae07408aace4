"""Which layers of a model can be factorised without changing what else it does."""

import dis
import inspect
from collections import Counter
from functools import cache
from itertools import pairwise

from torch import nn

from margrave.layers.low_rank.modules import Convolution, LowRank

_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


def survey(model: nn.Module) -> dict[str, str | None]:
    """Map the name of each layer with a weight matrix to why it must stay; None if it need not."""
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(False))
    reasons = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | Convolution):
            reasons[name] = _obstacle(layer, owners) or _read_from_outside(model, name)
        elif isinstance(layer, LowRank):
            reasons[name] = "low-rank already"
        elif isinstance(layer, _TRANSPOSED):
            reasons[name] = "a transposed convolution"
        elif not nn.utils.parametrize.is_parametrized(layer) and any(
            not nn.parameter.is_lazy(each) and each.ndim > 1 and "weight" in key
            for key, each in layer.named_parameters(recurse=False)
        ):
            reasons[name] = f"a {type(layer).__name__}"
    return reasons


def _obstacle(layer: nn.Linear | Convolution, owners: Counter[int]) -> str | None:
    if nn.utils.parametrize.is_parametrized(layer):
        return "a parametrised weight"
    if type(layer) not in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return f"a {type(layer).__name__}"
    if getattr(layer, "groups", 1) > 1:
        return "a grouped convolution"
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if "forward" in vars(layer) or any(getattr(layer, kind) for kind in hooks):
        return "hooks or a replaced forward"
    if owners[id(layer.weight)] > 1:
        return "a weight shared with another layer"
    return None


def _read_from_outside(model: nn.Module, name: str) -> str | None:
    """A frozen layer is a pair with no ``weight``, so code that reads one would fail on it."""
    path = name.split(".")
    ancestors = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    if any(path[-1] in _weights_read_by(type(each).forward) for each in ancestors):
        return "a weight that the enclosing module reads directly"
    return None


@cache
def _weights_read_by(forward: object) -> set[str]:
    """Return each ``name`` for which the function's code holds ``name.weight``."""
    code = getattr(inspect.unwrap(forward), "__code__", None)  # type: ignore[arg-type]
    steps = pairwise(dis.get_instructions(code) if code else ())
    return {
        first.argval
        for first, second in steps
        if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight"
    }
