"""A model as attacks see it: logits and input gradients, a batch at a time, with passes counted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from margrave.attacks.losses import Loss, Trial
from margrave.core.judging import logits_of
from margrave.core.tensors import precise


class Probe(NamedTuple):
    logits: Tensor
    values: Tensor
    gradient: Tensor


@dataclass
class Oracle:
    """Answers for any number of points, in batches of at most ``batch_size``.

    For a random model every answer is the mean of ``draws`` passes, and ``jitter`` is how far
    one draw may move a margin. A ``forgiving`` oracle takes a model that cannot be differentiated
    for one whose gradient is zero. The counts are of examples, not of batches.
    """

    model: Callable[[Tensor], Tensor]
    batch_size: int | None = None
    draws: int = 1
    jitter: float = 0.0
    forgiving: bool = False
    forward_passes: int = 0
    backward_passes: int = 0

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

    def tolerance(self, logits: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the margin whose sign another batch or draw could not plausibly change."""
        share = min(128 * torch.finfo(dtype).eps, 0.02)
        return logits.abs().nan_to_num(posinf=0).amax(1) * share + self.jitter

    def _batches(self, count: int) -> list[slice]:
        batches = max(1, -(-count // (self.batch_size or max(count, 1))))
        return [slice(count * i // batches, count * (i + 1) // batches) for i in range(batches)]

    def _forward(self, points: Tensor) -> Tensor:
        self.forward_passes += len(points)
        return precise(logits_of(self.model, points))

    def _probe(self, points: Tensor, labels: Tensor, rows: Tensor, loss: Loss) -> Probe:
        try:
            return self._evaluate(points, labels, rows, loss, differentiate=True)
        except RuntimeError as error:
            if not self.forgiving or is_out_of_memory(error):
                raise
        return self._evaluate(points, labels, rows, loss, differentiate=False)

    def _evaluate(
        self, points: Tensor, labels: Tensor, rows: Tensor, loss: Loss, *, differentiate: bool
    ) -> Probe:
        gradient = None
        with torch.set_grad_enabled(differentiate):
            points = points.detach().requires_grad_(differentiate)
            logits = self._forward(points)
            values = loss(Trial(points, logits, labels, rows))
            if values.requires_grad:
                self.backward_passes += len(points)
                # A sum, because a mean could underflow in half precision.
                (gradient,) = torch.autograd.grad(values.sum(), points, allow_unused=True)
        gradient = torch.zeros_like(points) if gradient is None else gradient.nan_to_num()
        return Probe(logits.detach(), values.detach(), gradient)


def is_out_of_memory(error: RuntimeError) -> bool:
    # The CPU's allocator raises no error class of its own.
    return isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
