"""What a model's outputs mean: logits, probabilities or their logarithms.

This is the one place that decides where the boundary of a single output lies. Proofs, attacks,
training, prediction and export all ask it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from margrave.core.errors import InputError
from margrave.core.ranges import ANY, LEEWAY, Range, Ranges
from margrave.core.tensors import precise

Kind = Literal["logit", "probability", "log-probability"]
BOUNDARIES: dict[Kind, float] = {"logit": 0.0, "probability": 0.5, "log-probability": -math.log(2)}

PROBES = 8
# Probes of these sizes reach the far ends of an output's range.
SCALES = (1.0, 30.0, 1000.0)


@dataclass(frozen=True)
class Squash:
    """A function that turns its input z into probabilities. ``gain · (z - middle)`` is the logit.

    A ``hard`` one is linear between 0 and 1, with the sigmoid's slope at the middle.
    """

    names: tuple[str, ...]
    gain: float = 1.0
    middle: float = 0.0
    hard: bool = False

    def logits(self, z: Tensor, batch: int) -> Tensor:
        rows = z.reshape(batch, -1)
        if self.middle:
            rows = rows - self.middle
        return rows if self.gain == 1 else rows * self.gain


# The soft ones come first, so that a clamp after a sigmoid does not hide it.
SQUASHES = (
    Squash(("softmax", "log_softmax")),
    Squash(("sigmoid", "expit", "special_expit", "logsigmoid", "log_sigmoid")),
    Squash(("tanh",), gain=2.0),
    Squash(("exp",)),
    Squash(("hardsigmoid",), gain=2 / 3, hard=True),
    Squash(("clamp", "clip", "hardtanh"), gain=4.0, middle=0.5, hard=True),
)


@dataclass(frozen=True)
class Head:
    """How to read a model's outputs. ``warnings`` announce what had to be guessed.

    ``squash`` is the last function of a model that ends in probabilities, if its input can stand
    for the logits. That input keeps its gradient where the probabilities round to 0 or 1.
    """

    kind: Kind = "logit"
    squash: Squash | None = None
    warnings: tuple[str, ...] = ()

    @property
    def boundary(self) -> float:
        """A single output above this means class 1."""
        return BOUNDARIES[self.kind]

    def scores(self, rows: Tensor) -> Tensor:
        """Return scores whose argmax is the decision, from the outputs alone."""
        if rows.shape[1] > 1 or self.kind == "logit":
            return with_class_zero(rows)
        # These are the slopes of the true logit at the boundary. Its far ends would be infinite.
        slope = 4 if self.kind == "probability" else 2
        return with_class_zero((precise(rows) - self.boundary) * slope)


class Intercept(TorchFunctionMode):
    """Keeps, as ``z``, the input of the last call of a squash."""

    def __init__(self, squash: Squash) -> None:
        super().__init__()
        self._names = squash.names
        self.z: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name.strip("_") in self._names and args:
            first = self._given(args[0], name.endswith("_") or bool(kwargs.get("inplace")))
            self.z, args = first.clone(), (first, *args[1:])  # The call may work in place.
        return func(*args, **kwargs)

    def _given(self, z: Tensor, in_place: bool) -> Tensor:
        return z


class _Inject(Intercept):
    """Gives a squash varied inputs, since the model's own may all be 0, or all saturated."""

    def __init__(self, squash: Squash) -> None:
        super().__init__(squash)
        self._generator = torch.Generator().manual_seed(0)
        self._noise = WeakIdKeyDictionary()

    def _given(self, z: Tensor, in_place: bool) -> Tensor:
        if z not in self._noise:
            self._noise[z] = torch.randn(z.shape, generator=self._generator).to(z)
        return z.copy_(self._noise[z]) if in_place else self._noise[z]


def with_class_zero(rows: Tensor) -> Tensor:
    """A single logit s stands for the pair (0, s)."""
    return F.pad(rows, (1, 0)) if rows.shape[1] == 1 else rows


def find_head(run: Callable[[Tensor], Tensor], like: Tensor) -> Head:
    """Inspect a model on inputs ``like`` these. ``run`` returns its outputs as rows."""
    generator = torch.Generator().manual_seed(0)
    probes = torch.rand(PROBES, *like.shape[1:], generator=generator).to(like.device, like.dtype)
    try:
        run(probes)
    except Exception:  # The model is particular about its batch size or the inputs' range.
        probes = like.detach().clone()
    with Ranges(probes) as ranges:
        outputs = run(probes)
    found = ranges.of(outputs)
    if outputs.shape[1] == 1:
        head = _single_output(found, lambda: _far_outputs(run, outputs, probes))
    else:
        head = Head("probability" if (found or ANY).low >= 0 else "logit")
    if head.kind == "logit":
        return head
    for squash in SQUASHES:
        with _Inject(squash) as seen:
            trial = run(probes)
        for signed in (squash, replace(squash, gain=-squash.gain)):
            if seen.z is not None and _explains(signed, seen.z, trial, head.kind):
                return replace(head, squash=signed)
    # Several scores that are merely never negative are logits like any others.
    return head if outputs.shape[1] == 1 or _close(outputs.sum(1), 1.0, outputs) else Head()


def _single_output(found: Range | None, far_outputs: Callable[[], Tensor]) -> Head:
    if found and found.is_probability:
        return Head("probability")
    if found and found.log:
        return Head("log-probability")
    seen = far_outputs()
    within = bool(len(seen) and seen.min() >= 0 and 0 < seen.max() <= 1)
    one_sided = found is not None and (found.low >= 0 or found.high <= 0)
    if within and (found is None or one_sided or seen.max() - seen.min() > 1 - LEEWAY):
        return _guess("probability", "because")
    if found and one_sided:
        raise InputError(
            f"The model's single output is never {'negative' if found.low >= 0 else 'positive'} "
            "and is not a probability, so the boundary between its two classes is unknown. "
            "Subtract your threshold from it in the model, or make the model return two scores."
        )
    return _guess("logit", "although") if within else Head()


def _guess(kind: Kind, conjunction: str) -> Head:
    warning = (
        f"The model's single output is read as a {kind}, with class 1 above {BOUNDARIES[kind]:g}, "
        f"{conjunction} it stayed within [0, 1] on all probes. To leave no doubt, make the model "
        "return two scores, such as torch.cat([1 - p, p], 1)."
    )
    return Head(kind, warnings=(warning,))


def _far_outputs(run: Callable[[Tensor], Tensor], outputs: Tensor, probes: Tensor) -> Tensor:
    """Return the outputs that are numbers, for ever larger inputs until one leaves [0, 1]."""
    seen = outputs.flatten()
    for scale in (sign * each for each in SCALES for sign in (1, -1)):
        if ((seen < 0) | (seen > 1)).any():
            break
        with suppress(Exception):  # The model may refuse inputs outside its range.
            seen = torch.cat([seen, run(scale * (2 * probes - 1)).flatten()])
    return seen[~seen.isnan()]


def _explains(squash: Squash, z: Tensor, outputs: Tensor, kind: Kind) -> bool:
    """Tell whether the outputs are the squash of ``z``, to within rounding."""
    batch, width = outputs.shape
    if z.numel() not in ((batch, 2 * batch) if width <= 2 else (batch * width,)):
        return False
    logits = squash.logits(precise(z), batch)
    expected = (logits / 4 + 0.5).clamp(0, 1) if squash.hard else logits.sigmoid()
    if logits.shape[1] == 1:
        expected = torch.cat([1 - expected, expected], 1)
    elif {"softmax", "exp"}.intersection(squash.names):
        expected = logits.softmax(1)
    elif width == 1:
        return False
    probabilities = outputs.exp() if kind == "log-probability" else outputs
    return _close(probabilities, expected[:, -width:], outputs)


def _close(values: Tensor, expected: Tensor | float, like: Tensor) -> bool:
    tolerance = max(1e-3, 4 * torch.finfo(like.dtype).eps)
    return bool(((values - expected).abs() <= tolerance).all())
