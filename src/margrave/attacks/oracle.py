"""A model as attacks see it: logits and input gradients, a batch at a time, with passes counted."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from margrave.attacks.losses import Loss, Trial, margins
from margrave.core.devices import is_out_of_memory
from margrave.core.errors import InputError
from margrave.core.outputs import Model, unsquashed_logits
from margrave.core.tensors import precise

SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


class Probe(NamedTuple):
    logits: Tensor
    values: Tensor
    gradient: Tensor


@dataclass
class Oracle:
    """Answers for any number of points, in batches of at most ``batch_size``.

    Points are rounded to ``dtype`` as they enter the model, and ``read`` gets its logits. For a
    random model every answer is the mean of ``draws`` passes, and ``jitter`` is how far one draw
    may move a margin. A ``forgiving`` oracle goes on when the model refuses to be differentiated.
    Whoever owns an oracle must report ``lack``, which says why a gradient was missing and so taken
    for zero. The counts are of examples, not of batches.
    """

    model: Model
    batch_size: int | None = None
    dtype: torch.dtype | None = None
    read: Callable[[Model, Tensor], Tensor] = unsquashed_logits
    draws: int = 1
    jitter: float = 0.0
    forgiving: bool = False
    forward_passes: int = 0
    backward_passes: int = 0
    writes_in_place: bool = False
    lack: str | None = None
    # A tensor once there has been a gradient, so that a GPU need not wait at each step.
    met_nan: Tensor | bool = False

    def logits(self, points: Tensor) -> Tensor:
        with torch.no_grad():
            parts = [
                _mean([self._forward(points[part]) for _ in range(self.draws)])
                for part in self._batches(len(points))
            ]
        return _joined(parts)

    def probe(self, points: Tensor, labels: Tensor, rows: Tensor, loss: Loss) -> Probe:
        """Evaluate ``loss`` and its gradient, which is zero where the model offers none."""
        if self.draws == 1 and self.batch_size is None:
            return self._probe(points, labels, rows, loss)
        parts = []
        for part in self._batches(len(points)):
            draws = [
                self._probe(points[part], labels[part], rows[part], loss) for _ in range(self.draws)
            ]
            parts.append([_mean(list(values)) for values in zip(*draws, strict=True)])
        return Probe(*(_joined(list(values)) for values in zip(*parts, strict=True)))

    def misclassifies(self, points: Tensor, labels: Tensor) -> Tensor:
        """Decide by a fresh pass which points get a wrong answer. Every break rests on this."""
        logits = self.logits(points)
        wrong = (logits.argmax(1) != labels) & ~logits.isnan().any(1)
        # Rounding depends on the batch, so a narrow break must also hold on its own.
        narrow = margins(logits, labels) > -self.tolerance(logits, points.dtype)
        for row in (wrong & narrow).nonzero()[:, 0].tolist():
            wrong[row] = self.logits(points[row][None])[0].argmax() != labels[row]
        return wrong

    def tolerance(self, logits: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the margin whose sign another batch or draw could not plausibly change."""
        share = min(128 * torch.finfo(self.dtype or dtype).eps, 0.02)
        return logits.abs().nan_to_num(posinf=0).amax(1) * share + self.jitter

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the passes that others make through the model. A recorded one counts both ways."""

        def count(module: nn.Module, given: tuple[Any, ...]) -> None:
            if module is self.model and given:
                self.forward_passes += len(given[0])
                if torch.is_grad_enabled() and given[0].requires_grad:
                    self.backward_passes += len(given[0])

        # A TorchScript module takes no hook of its own.
        with nn.modules.module.register_module_forward_pre_hook(count):
            yield

    def _batches(self, count: int) -> list[slice]:
        batches = max(1, -(-count // (self.batch_size or max(count, 1))))
        return [slice(count * i // batches, count * (i + 1) // batches) for i in range(batches)]

    def _forward(self, points: Tensor) -> Tensor:
        self.forward_passes += len(points)
        return precise(self.read(self.model, points.to(self.dtype or points.dtype)))

    def _probe(self, points: Tensor, labels: Tensor, rows: Tensor, loss: Loss) -> Probe:
        found = self._attempt(points, labels, rows, loss)
        if isinstance(found, Probe):
            return found
        if not self.writes_in_place and re.search("in-?place", found):
            self.writes_in_place = True
            return self._probe(points, labels, rows, loss)
        # Convolution libraries report a lack of memory in words of their own. So a first refusal
        # is believed only if one example meets it too.
        doubted = self.forgiving and not self.lack and len(points) > 1
        if doubted and isinstance(self._attempt(points[:1], labels[:1], rows[:1], loss), Probe):
            raise MemoryError(found)
        # An error that has nothing to do with gradients comes out here.
        plain = self._evaluate(points, labels, rows, loss, differentiate=False)
        if not self.forgiving:
            raise InputError(
                f"The model cannot be differentiated: {found} Square and mg.audit need no gradient."
            )
        self.lack = found
        return plain

    def _attempt(self, points: Tensor, labels: Tensor, rows: Tensor, loss: Loss) -> Probe | str:
        """Differentiate, or return the model's reason for refusing."""
        try:
            return self._evaluate(points, labels, rows, loss, differentiate=True)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return str(error).partition("\n")[0].rstrip(". ") + "."

    def _evaluate(
        self, points: Tensor, labels: Tensor, rows: Tensor, loss: Loss, *, differentiate: bool
    ) -> Probe:
        gradient = None
        with torch.set_grad_enabled(differentiate):
            points = points.detach().requires_grad_(differentiate)
            with _tolerating_writes() if self.writes_in_place else nullcontext():
                logits = self._forward(points)
            values = loss(Trial(points, logits, labels, rows))
            if values.requires_grad:
                self.backward_passes += len(points)
                # A sum, because a mean could underflow in half precision.
                (gradient,) = torch.autograd.grad(values.sum(), points, allow_unused=True)
        if gradient is None:
            if differentiate:
                self.lack = "Autograd finds no path from the input to the output."
            return Probe(logits.detach(), values.detach(), torch.zeros_like(points))
        self.met_nan = gradient.amax().isnan() | self.met_nan
        return Probe(logits.detach(), values.detach(), gradient.nan_to_num())


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@contextmanager
def _tolerating_writes() -> Iterator[None]:
    """Record a forward pass whose in-place writes would spoil its gradient, at a cost in memory.

    In evaluation mode Dropout returns its very input, so an in-place ReLU after it overwrites
    values that an earlier layer saved. Here every layer saves a copy.
    """
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().clone(), lambda tensor: tensor
    )
    with hooks, _SeparateViews():
        yield


class _SeparateViews(TorchFunctionMode):
    """Takes each part of a split as a view of its own, the only kind that autograd lets change."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in SPLITS or not args:
            return result
        return tuple(
            args[0].as_strided(part.shape, part.stride(), part.storage_offset()) for part in result
        )
