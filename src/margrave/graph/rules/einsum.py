"""``einsum`` of one signal and fixed tensors, as a chain of matrix products."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from margrave.graph.rules.calls import Call, rule
from margrave.graph.rules.products import ATTENTION, matrix_product
from margrave.graph.signals import Builder, Refusal, Signal

# An axis is named by its letter or, inside "...", by its place from the right.
Axes = list[str | int]


@rule("einsum")
def einsum(call: Call) -> Signal:
    terms, result = _parsed(call["equation"], call["tensors"])
    operands = list(zip(terms, call["tensors"], strict=True))
    signals = [each for each in operands if isinstance(each[1], Signal)]
    if len(signals) > 1:
        raise Refusal(ATTENTION)
    (ours, signal), fixed = signals[0], [each for each in operands if each is not signals[0]]
    ours, labels = _diagonals(ours, signal.labels)
    if not fixed and len(ours) > len(result):
        fixed = [([], torch.ones((), dtype=torch.float64))]
    for place, (theirs, weight) in enumerate(fixed):
        later = [axis for axes, _ in fixed[place + 1 :] for axis in axes]
        kept = [axis for axis in dict.fromkeys(result + later) if axis in ours + theirs]
        ours, labels = _product(call.graph, ours, labels, *_diagonals(theirs, weight), kept)
    return Signal(labels.permute([ours.index(axis) for axis in result]))


def _parsed(equation: str, operands: list[Any]) -> tuple[list[Axes], Axes]:
    """Return the axes of each operand and of the result."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def spelled(term: str, unnamed: int) -> Axes:
        before, dots, after = term.partition("...")
        return [*before, *range(-unnamed if dots else 0, 0), *after]

    terms = [
        spelled(term, operand.ndim - len(term) + len("..."))
        for term, operand in zip(given.split(","), operands, strict=True)
    ]
    counts = Counter(axis for term in terms for axis in term)
    if not arrow:
        wanted = "..." + "".join(sorted(a for a in counts if isinstance(a, str) and counts[a] == 1))
    return terms, spelled(wanted, sum(isinstance(axis, int) for axis in counts))


def _diagonals(axes: Axes, tensor: Tensor) -> tuple[Axes, Tensor]:
    """Take the diagonal wherever a letter is repeated."""
    for axis in dict.fromkeys(axes):
        while len(places := [i for i, each in enumerate(axes) if each == axis][:2]) == 2:
            tensor = tensor.diagonal(0, *places)
            axes = [each for i, each in enumerate(axes) if i not in places] + [axis]
    return axes, tensor


def _product(
    graph: Builder, ours: Axes, labels: Tensor, theirs: Axes, weight: Tensor, kept: Axes
) -> tuple[Axes, Tensor]:
    """Multiply a signal by a weight, and sum over the axes that are not ``kept``."""
    summed = [axis for axis in dict.fromkeys(ours + theirs) if axis not in kept]
    shared = [axis for axis in kept if axis in ours and axis in theirs]
    rows = [axis for axis in kept if axis not in theirs]
    columns = [axis for axis in kept if axis not in ours]
    sides: dict[str | int, int] = {}
    for axis, side in zip(ours + theirs, labels.shape + weight.shape, strict=True):
        sides[axis] = max(side, sides.get(axis, 1))

    def arranged(tensor: Tensor, axes: Axes, *groups: Axes) -> Tensor:
        order = [axis for group in groups for axis in group]
        axes = axes + [axis for axis in order if axis not in axes]
        tensor = tensor.reshape([*tensor.shape, *[1] * (len(axes) - tensor.ndim)])
        moved = tensor.expand([sides[axis] for axis in axes]).permute([*map(axes.index, order)])
        return moved.reshape([math.prod(sides[axis] for axis in group) for group in groups])

    left = Signal(arranged(labels, ours, shared, rows, summed))
    product = matrix_product(graph, left, arranged(weight, theirs, shared, summed, columns))
    axes = shared + rows + columns
    return axes, product.labels.view([sides[axis] for axis in axes])
