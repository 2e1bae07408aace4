"""From whatever a model returns to ``(batch, classes)`` scores whose argmax is its decision."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from margrave.core.devices import own_random_state
from margrave.core.errors import InputError
from margrave.core.heads import Head, Intercept, find_head, with_class_zero
from margrave.core.tensors import precise

Model = Callable[[Tensor], Any]

# Finding a head makes the host wait, so each model is inspected once and not at every step.
_heads = WeakIdKeyDictionary()


def logits_of(model: Model, inputs: Tensor) -> Tensor:
    """Return ``(batch, classes)`` scores whose argmax is the model's own decision.

    Several outputs come as they are, probabilities too. A single one becomes the pair (0, s),
    where the logit s is positive exactly when the output is above its boundary.
    """
    head, rows, before = _read(model, inputs, several=False)
    if before is None:
        return head.scores(rows)
    logit = precise(before if before.shape[1] == 1 else before.diff(dim=1))
    # The gradient comes from the logit alone: that of a saturated output is 0 or NaN.
    lead = head.scores(rows.detach())[:, 1:] + (logit - logit.detach()).nan_to_num()
    # Next to the boundary, rounding can put the two on different sides. The output decides.
    agree = (logit.sign() == lead.sign()) & logit.isfinite() & ~lead.isnan()
    return with_class_zero(torch.where(agree, logit, lead))


def unsquashed_logits(model: Model, inputs: Tensor) -> Tensor:
    """Return logits for a loss: from before a final softmax or sigmoid, if there is one.

    Their argmax is the model's decision except where its outputs round to a tie.
    """
    head, rows, before = _read(model, inputs, several=True)
    if before is not None:
        return with_class_zero(before)
    if head.kind == "probability" and rows.shape[1] > 1:
        return rows.clamp(min=torch.finfo(rows.dtype).tiny).log()
    return head.scores(rows)


def outputs_of(model: Model, inputs: Tensor) -> Tensor:
    """Return the model's own scores as ``(batch, outputs)``, whatever they mean."""
    return as_rows(output_tensor(model(inputs.clone())), len(inputs))  # It may work in place.


def output_tensor(outputs: Any) -> Tensor:
    """Pick the scores from a tensor, a tuple, or a dict or object with ``logits``."""
    return _candidates(outputs)[0]


def as_rows(outputs: Tensor, batch: int) -> Tensor:
    """Shape a model's scores as ``(batch, outputs)``, whichever axes it squeezed or kept."""
    if outputs.ndim == 2 and outputs.shape[0] == batch and outputs.shape[1] != 1:
        return outputs
    batch_first = batch == 1 or outputs.shape[:1] == (batch,)
    sides = outputs.shape if batch == 1 else outputs.shape[1:]
    if not batch_first or sum(side != 1 for side in sides) > 1:
        raise InputError(
            "The model must return one row of logits per input, but gave shape "
            f"{tuple(outputs.shape)} for a batch of {batch}."
        )
    rows = outputs.reshape(batch, -1) if batch else outputs.reshape(0, 1)
    if rows.shape[1] == 1 and not rows.is_floating_point():
        raise InputError(
            f"The model returns one value of type {rows.dtype} for each input, which looks like "
            "a class. Make it return the logits or probabilities that it picks the class from."
        )
    return rows


def head_of(model: Model, inputs: Tensor) -> Head:
    """Tell how the model's outputs are read, and what had to be guessed."""
    with _undisturbed(model, inputs.device):
        candidates = _candidates(model(inputs.clone()))
    head = _head(model, inputs, as_rows(candidates[0], len(inputs)))
    if len(candidates) == 1:
        return head
    shapes = ", ".join(str(tuple(each.shape[1:])) for each in candidates)
    guess = (
        f"The model returns several tensors, with shapes {shapes} for one input. The first is "
        'read as its scores; if that is wrong, return them alone, or in a dict under "logits".'
    )
    return replace(head, warnings=(guess, *head.warnings))


def forget_head(model: Model) -> None:
    """Inspect the model anew when it is next run, since its owner may have changed it."""
    _heads.pop(model, None)


def _read(model: Model, inputs: Tensor, *, several: bool) -> tuple[Head, Tensor, Tensor | None]:
    """Return the head, the outputs, and the logits before the head's squash if it has one.

    The head of several outputs is looked into only for ``several``.
    """
    single, head = _known(model)
    if head is None or head.squash is None or not (single or several):
        rows = outputs_of(model, inputs)
        if rows.shape[1] > 1 and not several:
            return Head(), rows, None
        head = head or _head(model, inputs, rows)
        if head.squash is None:
            return head, rows, None
    with Intercept(head.squash) as seen:
        rows = outputs_of(model, inputs)
    return head, rows, None if seen.z is None else head.squash.logits(seen.z, len(inputs))


def _candidates(outputs: Any) -> list[Tensor]:
    """List what may be the scores, the likeliest first."""
    if isinstance(outputs, Tensor):
        return [outputs]
    is_mapping = isinstance(outputs, Mapping)
    named = outputs.get("logits") if is_mapping else getattr(outputs, "logits", None)
    if isinstance(named, Tensor):
        return [named]
    if is_mapping or isinstance(outputs, tuple | list):
        parts = outputs.values() if is_mapping else outputs
        tensors = [each for each in parts if isinstance(each, Tensor) and each.is_floating_point()]
        # A loss has no axes, and feature maps have many.
        tensors = [each for each in tensors if each.ndim in (1, 2)] or tensors
        if len(tensors) == 1 or (tensors and not is_mapping):
            return tensors
    keys = f" with the keys {', '.join(map(repr, outputs))}" if is_mapping else ""
    raise InputError(
        "The model must return a tensor of logits, a tuple that starts with one, or a dict with "
        f'"logits", not {type(outputs).__name__}{keys}.'
    )


def _state(model: Model) -> tuple[int, ...]:
    """Many models add their sigmoid in evaluation mode only, and users replace last layers."""
    return (model.training, *map(id, model.modules())) if isinstance(model, nn.Module) else ()


def _known(model: Model) -> tuple[bool, Head | None]:
    """Return whether the model has a single output, and its head, if that has been found."""
    found = _heads.get(model)
    return found.get(_state(model), (False, None)) if found else (False, None)


def _head(model: Model, inputs: Tensor, rows: Tensor) -> Head:
    if head := _known(model)[1]:
        return head
    # Whoever is recording the model's calls should not take this look for one of them.
    with torch._C.DisableTorchFunction():
        may_be_squashed = rows.shape[1] == 1 or (
            rows.is_floating_point() and bool(((rows >= 0) & (rows <= 1)).all())
        )
    head = Head()
    if may_be_squashed and len(inputs):
        with _undisturbed(model, inputs.device):
            head = find_head(lambda probes: outputs_of(model, probes), inputs)
    if len(inputs):
        _heads.setdefault(model, {})[_state(model)] = rows.shape[1] == 1, head
    return head


@contextmanager
def _undisturbed(model: Model, device: torch.device) -> Iterator[None]:
    """Keep an extra pass from changing running statistics or the random state."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    leaves = [each for each in modules if each.training and not any(True for _ in each.children())]
    learning = [each for each in leaves if any(True for _ in each.buffers())]
    buffers = [(each, each.clone()) for each in modules[0].buffers()] if modules else []
    try:
        for module in learning:
            module.training = False
        with own_random_state(device), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in learning:
            module.training = True
        for buffer, saved in buffers:
            if buffer.layout is torch.strided and not buffer.is_inference():
                buffer.data.copy_(saved)  # A backward pass that is pending must not see a write.
