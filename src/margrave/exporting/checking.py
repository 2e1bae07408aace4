"""Compare a written file with the model, relative to the size of what the model computes."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from margrave.core.errors import InputError, warn
from margrave.core.outputs import head_of, unsquashed_logits

TOLERANCE = 1e-4
# Of how much the results differ between inputs, the file may miss this share.
SPREAD_TOLERANCE = 1e-2
COMPARED_BATCHES = (1, 5)
EPSILON = torch.finfo(torch.float32).eps


def check_outputs(
    shipped: Callable[[Tensor], list[Tensor]],
    live: nn.Module,
    probes: Tensor,
    names: list[str],
    *,
    squashed: bool,
) -> None:
    """Compare what a recipient gets. ``squashed`` outputs are probabilities."""
    for batch in COMPARED_BATCHES:
        for at, (name, theirs) in enumerate(zip(names, shipped(probes[:batch]), strict=True)):
            # Runtimes compute a tiny probability only to a fixed number of decimals.
            least = TOLERANCE if squashed and at == 0 else 0.0
            _compare(name, partial(_output, at), live, probes, theirs, batch, least)


def check_before_squash(reopened: nn.Module, live: nn.Module, probes: Tensor) -> None:
    """Compare the logits before a final softmax or sigmoid, which hides them once it saturates."""
    if head_of(reopened, probes).squash is None:
        return
    for batch in COMPARED_BATCHES:
        theirs = unsquashed_logits(reopened, probes[:batch])
        _compare("logits before the last function", unsquashed_logits, live, probes, theirs, batch)


def check_model(model: nn.Module, probes: Tensor) -> None:
    """Refuse a model that no file could match, and say when the comparison shows little."""
    first, again = (unsquashed_logits(model, probes) for _ in range(2))
    if not model(probes.clone()).isfinite().all():
        raise InputError("Cannot export this model: its logits hold NaN or infinite values.")
    if not torch.equal(first, again):
        raise InputError(
            "Cannot export this model: it is random or keeps state, so a file's logits would "
            "differ from the model's. Switch that off in evaluation mode."
        )
    if (first == first[0]).all():
        warn("The model gives one output for all trial inputs, so the file's check is weak.")


def _output(at: int, model: nn.Module, inputs: Tensor) -> Tensor:
    return tree_leaves(model(inputs.clone()))[at]


def _compare(
    name: str,
    read: Callable[[nn.Module, Tensor], Tensor],
    live: nn.Module,
    probes: Tensor,
    theirs: Tensor,
    batch: int,
    least: float = 0.0,
) -> None:
    every = read(live, probes)
    ours = every if batch == len(probes) else read(live, probes[:batch])
    size, spread = _largest(every), _largest(every - every[0])
    # A large bias that all inputs share must not hide the rest.
    allowed = max(least, min(TOLERANCE * size, SPREAD_TOLERANCE * spread + 64 * EPSILON * size))
    if ours.shape == theirs.shape:
        if torch.allclose(ours, theirs, 0, allowed):
            return
        # Where terms cancel, rounding is large beside the result. Measure how large.
        with suppress(RuntimeError, TypeError):
            exact = read(copy.deepcopy(live).double(), probes.double())
            allowed = min(allowed + 32 * _largest(exact - every), TOLERANCE * max(1.0, size))
        if torch.allclose(ours, theirs, 0, allowed):
            return
    raise InputError(
        f"The exported {name} differ from the model's by more than {allowed:.1g} on a batch of "
        f"{batch}, so nothing was written. Does the model branch on the size of its batch?"
    )


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())
