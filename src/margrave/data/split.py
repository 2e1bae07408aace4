"""Labelled examples, in memory or mapped from disk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from margrave.core.errors import InputError
from margrave.data.sampling import fair_order


@dataclass(frozen=True, eq=False)
class Split:
    """Inputs and their labels. It unpacks as ``inputs, labels = split``.

    ``stored`` holds floats, or bytes that stand for pixels in [0, 1]; it may map a file larger
    than memory. ``rows`` picks this split's examples from it, so that subsets copy nothing.
    """

    stored: Tensor
    labels: Tensor
    rows: Tensor | None = None
    classes: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.inputs, self.labels))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape[1:])

    @property
    def inputs(self) -> Tensor:
        """All the inputs as floats. Use ``batches`` for a split larger than memory."""
        return self.batch(slice(None))[0]

    def batch(self, indices: Tensor | slice) -> tuple[Tensor, Tensor]:
        inputs = self.stored[indices if self.rows is None else self.rows[indices]]
        return inputs / 255 if inputs.dtype == torch.uint8 else inputs, self.labels[indices]

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.batch(slice(start, start + size))

    def subset(self, indices: Tensor | slice) -> "Split":
        rows = torch.arange(len(self)) if self.rows is None else self.rows
        return replace(self, labels=self.labels[indices], rows=rows[indices])

    def sample(self, limit: int | None) -> "Split":
        """Return at most ``limit`` examples: the first, unless the classes are in some order.

        A larger sample begins with the smaller one, until it holds all examples.
        """
        if limit is None or limit >= len(self):
            return self.subset(slice(None))
        return self.subset(fair_order(self.labels)[:limit])

    def check_labels(self, classes: int) -> None:
        wrong = ((self.labels < 0) | (self.labels >= classes)).nonzero()
        if len(wrong):
            first = int(wrong[0])
            raise InputError(
                f"Example {first} has the label {int(self.labels[first])}, but the model has "
                f"{classes} classes, so labels must be 0 to {classes - 1}."
            )


@dataclass(frozen=True, eq=False)
class Data:
    """A data set: three splits, and the box and scale that threats to it should use.

    ``source`` and ``options`` are the arguments with which ``load_data`` gives it again.
    ``warnings`` are caveats on any figure that is measured on ``test``.
    """

    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    box: tuple[float, float] | None
    scale: Tensor | None = None
    source: str | None = None
    options: dict[str, Any] | None = None
    warnings: tuple[str, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.input_shape


def hold_out(split: Split, share: float, seed: int = 0) -> tuple[Split, Split]:
    """Divide a split at random, class by class, into the rest and ``share`` of it."""
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))
    by_class = order[split.labels[order].argsort(stable=True)]
    quota = (torch.arange(len(split) + 1, dtype=torch.float64) * share + 1e-9).floor()
    held = torch.zeros(len(split), dtype=torch.bool)
    held[by_class] = quota.diff() > 0
    # Both parts stay shuffled, so that their first examples are a fair sample of a sorted file.
    return split.subset(order[~held[order]]), split.subset(order[held[order]])


def as_split(examples: Any) -> Split:
    """Accept a split, an ``(inputs, labels)`` pair, a ``Dataset`` or a ``DataLoader``."""
    if isinstance(examples, Split):
        split = examples
    elif isinstance(examples, Dataset | DataLoader):
        split = _from_pair(*_drain(examples))
    elif isinstance(examples, tuple | list) and len(examples) == 2:
        split = _from_pair(*examples)
    else:
        raise InputError(
            "Examples must be a split such as data.test, an (inputs, labels) pair, a Dataset or "
            f"a DataLoader, not {type(examples).__name__}."
        )
    if not len(split):
        raise InputError("There are no examples.")
    return split


def _drain(examples: Dataset[Any] | DataLoader[Any]) -> tuple[Tensor, Tensor]:
    loader = examples if isinstance(examples, DataLoader) else DataLoader(examples, 256)
    with torch.random.fork_rng([]):  # A loader draws a seed from the caller's random state.
        batches = list(loader)
    if not batches or not all(
        isinstance(each, tuple | list) and len(each) == 2 for each in batches
    ):
        raise InputError("A Dataset or DataLoader must give at least one (inputs, labels) pair.")
    inputs, labels = zip(*batches, strict=True)
    return torch.cat([_tensor(x) for x in inputs]), torch.cat([_tensor(y) for y in labels])


def _tensor(values: Any) -> Tensor:
    try:
        return (
            values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"Inputs and labels must be arrays of numbers: {error}") from error


def _from_pair(raw_inputs: Any, raw_labels: Any) -> Split:
    inputs, labels = _tensor(raw_inputs), _tensor(raw_labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if inputs.ndim < 2 or labels.shape != inputs.shape[:1]:
        raise InputError(
            f"Inputs of shape {tuple(inputs.shape)} need a batch axis and one label each, "
            f"but the labels have shape {tuple(labels.shape)}."
        )
    if labels.is_floating_point() and not (labels == labels.round()).all():
        raise InputError("Labels must be whole numbers that count classes from 0.")
    if not inputs.is_floating_point():
        raise InputError(
            f"Inputs must be floats, not {inputs.dtype}. Divide 8-bit pixels by 255 first."
        )
    return Split(inputs, labels.long())
