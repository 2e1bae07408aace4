"""Show that a program treats each example alike at every batch size.

The translation sees two examples, where ``x.roll(2, 0)`` and ``x / (len(x) - 1)`` look like
``x``. Here the batch size B is a symbol. Each tensor that depends on it must have one axis that
runs over (outer, B, inner), and no operation may tell positions along B apart or use B as a number.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from margrave.graph.nodes import (
    FORWARD,
    ancestors,
    has_tag,
    name_of,
    named_arguments,
    place_of,
    tensors_in,
)
from margrave.graph.refusals import reason, refusal
from margrave.graph.rules.calls import rule_for
from margrave.graph.signals import Refusal
from margrave.graph.table import names_in
from margrave.graph.tracing import result_of

# No machine holds a larger batch.
LARGEST_BATCH = 2**31
SIZE_ARGUMENTS = ("size", "shape", "sizes", "repeats")
BOUND_ARGUMENTS = ("start", "end", "length", "split_size", "split_sizes")
AXIS_ARGUMENTS = ("dim", "dims", "dim1", "dim2", "dimension")
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
RESHAPES = names_in("reshape")
# These may move the batch axis, or lay whole batches side by side and part them again.
ANY_AXIS = """
    cat chunk concat concatenate hstack moveaxis movedim permute repeat split split_with_sizes
    stack swapaxes swapdims tile transpose
"""
FILLS = ("zeros", "ones", "full", "empty")
SPREADS = ("expand", "expand_as", "broadcast_to", "repeat", "tile")
# How many of the last axes these act on. Others say it in their names, as conv2d does.
LAST_AXES = {"tril": 2, "triu": 2, "im2col": 3, "pixel_shuffle": 3, "pixel_unshuffle": 3}
FIRST_AXIS_ONLY = ("fliplr", "channel_shuffle", "convolution", "fourier", "batch_norm", "prelu")

AS_A_NUMBER = (
    "uses the batch size as a number, so the answer for one example may differ with its "
    "batch; use it only in shapes"
)
FIXED_SIZE = (
    "needs the batch size as a plain number, as a loop over the examples does, so what it does "
    "may differ at other sizes; use tensor operations on the whole batch"
)
COUNTS = (
    "counts along the batch by arange, and margrave cannot tell whether each example keeps its "
    "place; write x[:, i] for x[torch.arange(len(x)), i]"
)
BY_POSITION = (
    "treats examples by their positions in the batch, so the answer for one example may differ "
    "with its batch; treat each example alone"
)


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def check_batches(program: ExportedProgram) -> None:
    """Check the operations that the output of a pure program needs, in order."""
    layouts = _Layouts(program.graph.find_nodes(op="placeholder")[-1])
    if not layouts.batch.free_symbols:
        raise refusal([(FORWARD, FIXED_SIZE)])
    for node in ancestors(result_of(program)):
        try:
            layouts.visit(node)
        except Refusal as refused:
            raise refusal([(place_of(node), str(refused))]) from None


class _Layouts:
    def __init__(self, source: fx.Node) -> None:
        self.batch = expression(source.meta["val"].shape[0])
        # For each node with a batch axis, how many places in a row one example takes on it.
        self.inner: dict[fx.Node, sympy.Expr] = {source: sympy.Integer(1)}

    def visit(self, node: fx.Node) -> None:
        results, name = tensors_in(node.meta.get("val")), name_of(node)
        if node.op != "call_function" or not results:
            return
        given = named_arguments(node.target, node.args, node.kwargs)
        data = [each for each in node.all_input_nodes if each in self.inner]
        if name.startswith("new_") or name.endswith("_as") or name == "to":
            data = [each for each in data if each is node.args[0] and not name.startswith("new_")]
        numbers = {
            key for key, value in given.items() if any(map(self._is_number, tree_leaves(value)))
        }
        shapes = name in RESHAPES or name in SPREADS or name.removeprefix("new_") in FILLS
        cuts = name in ("slice", "slice_scatter", "narrow", "split", "split_with_sizes")
        if numbers - {*(SIZE_ARGUMENTS if shapes else BOUND_ARGUMENTS if cuts else ())}:
            raise Refusal(COUNTS if name == "arange" else AS_A_NUMBER)
        # Beside their result, BatchNorm and its like return tensors that nothing reads.
        results = results if "split" in name or name == "chunk" else results[:1]
        if not data:
            if any(map(self._has_batch, results[0].shape)):
                if not shapes:
                    raise Refusal(AS_A_NUMBER)
                self.inner[node] = self._axis(results[0])[1]
            elif numbers:
                raise Refusal(AS_A_NUMBER)
            return
        inners = {self.inner[each] for each in data}
        if len(inners) > 1:
            raise Refusal(BY_POSITION)
        inner = inners.pop()
        if node.target is not operator.getitem:
            inner = self._moved(node, name, given, data, results[0], inner, bool(numbers and cuts))
        for result in results:
            if not (inner.is_integer and (self._axis(result)[1] / inner).is_integer):
                raise Refusal(BY_POSITION)
        self.inner[node] = inner

    def _moved(
        self,
        node: fx.Node,
        name: str,
        given: dict[str, Any],
        data: list[fx.Node],
        result: Tensor,
        inner: sympy.Expr,
        cuts_by_batch: bool,
    ) -> sympy.Expr:
        """Check that an operation leaves the batch axis alone. Return its result's ``inner``."""
        # What is written into a tensor need not have its axes.
        operand = result if "scatter" in name or name == "index_put" else data[0].meta["val"]
        (axis, multiple), (new_axis, new_multiple) = self._axis(operand), self._axis(result)
        if name in RESHAPES:
            return (
                inner * _entries(operand.shape[axis + 1 :]) / _entries(result.shape[new_axis + 1 :])
            )
        axes = [
            each
            for key in AXIS_ARGUMENTS
            for each in tree_leaves(given.get(key))
            if each is not None
        ]
        along = axis in {each % operand.ndim for each in axes}
        if cuts_by_batch and not along:
            raise Refusal(AS_A_NUMBER)
        if name in ANY_AXIS.split():
            return inner
        if along and name == "repeat_interleave" and isinstance(given["repeats"], int):
            return inner * given["repeats"]
        if along and name in ("slice", "slice_scatter", "narrow"):
            ends = [given.get(key) for key in BOUND_ARGUMENTS]
            if given.get("step", 1) == 1 and all(self._is_whole(end, inner) for end in ends):
                return inner
        known = rule_for(name) or has_tag(node.target, torch.Tag.pointwise)
        flattens = name in ("roll", "repeat_interleave") and not axes
        if (
            along
            or flattens
            or multiple != new_multiple
            or _reaches(name, given, axis, operand.ndim)
        ):
            raise Refusal(BY_POSITION)
        if not known:
            raise Refusal(reason(name))
        return inner

    def _has_batch(self, size: Any) -> bool:
        return not isinstance(size, int) and self.batch in expression(size).free_symbols

    def _is_number(self, argument: Any) -> bool:
        """Tell whether an argument is a number that depends on the batch size."""
        value = argument.meta.get("val") if isinstance(argument, fx.Node) else None
        return isinstance(value, SYMBOLS) and self._has_batch(value)

    def _is_whole(self, end: Any, inner: sympy.Expr) -> bool:
        """Tell whether a slice's end falls between whole batches."""
        end = expression(end.meta["val"] if isinstance(end, fx.Node) else end or 0)
        multiple = end / (self.batch * inner)
        return bool(multiple.is_Integer or (end.is_Integer and end >= 2**62))

    def _axis(self, tensor: Tensor) -> tuple[int, sympy.Expr]:
        """Return the batch axis, and how many times longer than the batch it is."""
        axes = [axis for axis, side in enumerate(tensor.shape) if self._has_batch(side)]
        if len(axes) == 1:
            multiple = expression(tensor.shape[axes[0]]) / self.batch
            if multiple.is_integer and self.batch not in multiple.free_symbols:
                return axes[0], multiple
        raise Refusal(BY_POSITION)


def _entries(sides: Sequence[Any]) -> sympy.Expr:
    return sympy.Mul(*map(expression, sides))


def _reaches(name: str, given: dict[str, Any], axis: int, rank: int) -> bool:
    """Tell whether an operation that does not name its axes acts on ``axis``."""
    if name in ("pad", "constant_pad_nd"):
        return any(given["pad"][2 * (rank - 1 - axis) :][:2])
    if name in ("index", "index_put"):
        covered = []
        for index in given["indices"]:
            value = None if index is None else index.meta["val"]
            is_mask = value is not None and value.element_size() == 1
            covered += [value is not None] * (value.ndim if is_mask else 1)  # type: ignore[union-attr]
        return any(covered[axis : axis + 1])
    last = next((n for n in (1, 2, 3) if f"{n}d" in name), LAST_AXES.get(name, 0))
    return axis >= rank - last or (axis > 0 and any(word in name for word in FIRST_AXIS_ONLY))


def untried_size(paths: Sequence[Sequence[sympy.Basic]]) -> int | None:
    """Return a batch size from 2 up that meets the conditions of none of the ``paths``.

    A comparison of polynomials keeps its truth between their roots, so few sizes stand for all.
    """
    sizes = {2}
    for comparison in {atom for path in paths for each in path for atom in each.atoms(sympy.Rel)}:
        difference, symbols = comparison.lhs - comparison.rhs, comparison.free_symbols
        if len(symbols) != 1 or not difference.is_polynomial(*symbols):
            readable = _at(comparison, sympy.Symbol("batch", integer=True))
            why = f"takes a path that differs with the batch size ({readable})"
            raise refusal([(FORWARD, f"{why}; make it one function of each example")])
        for root in sympy.Poly(difference, *symbols).real_roots():
            sizes.update(range(math.floor(root), math.floor(root) + 2))
    for size in sorted(size for size in sizes if 2 <= size <= LARGEST_BATCH):
        if not any(all(_at(each, size) for each in path) for path in paths):
            return size
    return None


def _at(condition: sympy.Basic, size: int | sympy.Symbol) -> sympy.Basic:
    return condition.xreplace(dict.fromkeys(condition.free_symbols, sympy.sympify(size)))
