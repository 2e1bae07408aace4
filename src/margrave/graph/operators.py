"""The operators of a frozen graph. Each maps batches of flat vectors to a batch of flat vectors."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.graph.maps import LinearMap
from margrave.graph.rounding import up


class Operator(ABC):
    @abstractmethod
    def __call__(self, *inputs: Tensor) -> Tensor: ...

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()


class Input(Operator):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Affine(Operator):
    """``map(x) + bias``.

    Where the coefficients had to be computed, as for BatchNorm, they are at most ``drift``
    float64 roundings from the model's: relative to the map's entries, and to ``bias_size``,
    which bounds the norm of the bias before any cancellation.
    """

    map: LinearMap
    bias: Tensor | None = None
    bias_size: float = field(default=0.0, compare=False)
    drift: int = 0

    def __call__(self, *inputs: Tensor) -> Tensor:
        outputs = self.map(inputs[0])
        return outputs if self.bias is None else outputs + self.bias.to(outputs)

    @property
    def kind(self) -> str:
        return type(self.map).__name__.lower()


class Add(Operator):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + inputs[1]


class Concat(Operator):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


class Nonlinear(Operator):
    """An operator of one input that is not affine."""


@dataclass(frozen=True, eq=False)
class Kink(Nonlinear):
    """``x`` above zero and ``slope * x`` below: ReLU, its leaky forms and the absolute value."""

    slope: Tensor

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x.relu() + self.slope.to(x) * x.clamp(max=0) if self.slope.any() else x.relu()

    @property
    def slopes(self) -> tuple[float, float]:
        return min(float(self.slope.min()), 1.0), max(float(self.slope.max()), 1.0)

    @property
    def turns(self) -> tuple[float, ...]:
        return (0.0,) if self.slopes[0] < 0 else ()

    @property
    def kind(self) -> str:
        return "leaky_relu" if self.slope.any() else "relu"


def written_gelu(x: Tensor, linear: float, cubic: float) -> Tensor:
    """The tanh form of GELU, with the constants that a model has written out."""
    return 0.5 * x * (1 + torch.tanh(linear * x + cubic * x**3))


OWN_CURVES = {"written_gelu": written_gelu}


@dataclass(frozen=True, eq=False)
class Curve(Nonlinear):
    """The element-wise function ``name`` of ``OWN_CURVES``, ``torch.nn.functional`` or ``torch``.

    All its secants have ``slopes`` in that interval, and between the ``knots`` its second
    derivative is at most ``curvature`` in size. PyTorch's version is within ``jump`` of it.
    ``turns`` are all the points where it changes between falling and rising, or empty if they are
    not listed, as for a sine. They are rounded, so they serve estimates and no proof.
    """

    name: str
    slopes: tuple[float, float]
    curvature: float
    knots: tuple[float, ...] = ()
    options: tuple[tuple[str, float | str], ...] = ()
    jump: float = 0.0
    turns: tuple[float, ...] = field(default=(), compare=False)

    def __call__(self, *inputs: Tensor) -> Tensor:
        name = self.name
        function: Any = OWN_CURVES.get(name) or getattr(F, name, None) or getattr(torch, name)
        return function(inputs[0], **dict(self.options))

    @property
    def kind(self) -> str:
        return self.name


class MaxMin(Nonlinear):
    """The maxima of the two halves, then their minima."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        first, second = inputs[0].chunk(2, 1)
        return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], 1)


@dataclass(frozen=True, eq=False)
class Pool(Nonlinear):
    """The maximum of each row of ``windows``, or its ``power``-norm. Index ``size`` is a gap."""

    windows: Tensor
    size: int
    power: int | None = None

    def read(self, inputs: Tensor, gap: float) -> Tensor:
        index = self.windows.flatten().expand(len(inputs), -1)
        return F.pad(inputs, (0, 1), value=gap).gather(1, index).unflatten(1, self.windows.shape)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.power is None:
            return self.read(inputs[0], -torch.inf).amax(2)
        entries = self.read(inputs[0], 0.0)
        # Without this scaling, high powers of small entries would underflow.
        unit = entries.abs().amax(2, keepdim=True).clamp(min=torch.finfo(entries.dtype).tiny)
        return torch.linalg.vector_norm(entries / unit, self.power, dim=2) * unit[..., 0]

    @property
    def kind(self) -> str:
        return "max_pool" if self.power is None else f"l{self.power}_pool"


@dataclass(frozen=True, eq=False)
class Sort(Nonlinear):
    """Sort each run of ``width`` entries upwards."""

    width: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].unflatten(1, (-1, self.width)).sort(2).values.flatten(1)


@dataclass(frozen=True, eq=False)
class Softmax(Nonlinear):
    """The softmax of each run of ``width`` entries, or its logarithm."""

    width: int
    log: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = inputs[0].unflatten(1, (-1, self.width))
        return (rows.log_softmax(2) if self.log else rows.softmax(2)).flatten(1)

    @property
    def lipschitz(self) -> float:
        return up(math.sqrt(self.width)) if self.log else 0.5
