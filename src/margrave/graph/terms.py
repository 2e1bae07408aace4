"""Record what a real run computes, as a term: its output in terms of its input and constants.

The record is made at PyTorch's dispatcher, where nothing is left but kernels and memory. An
operand is a window on a storage, and a storage holds the term of whatever last wrote to it. So
views, ``.data`` and in-place writes need no rules: two runs have the same term only if they put
the same entries through the same kernels, with constants of the same values.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from margrave.graph import refusals
from margrave.graph.frozen import fingerprint
from margrave.graph.nodes import has_tag, named_arguments, tensors_in

# These count their axes from the right, or can be made to, so leading axes of length 1 are idle.
ALONG_AXES = ("_softmax", "_log_softmax", "sum", "mean", "amax", "amin", "cat", "sort", "copy_")
REBINDS = ("set_", "resize_", "resize_as_", "as_strided_")
FAILS_ON_VALUES = (
    "assert",
    "check_errors",
    "cholesky",
    "cross_entropy",
    "multinomial",
    "bernoulli",
)


class Storage(StorageWeakRef):
    """PyTorch's own class cannot be compared with None, which stands for sparse memory here."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Storage) and self.cdata == other.cdata

    __hash__ = StorageWeakRef.__hash__


def storage_of(tensor: Tensor) -> Storage | None:
    """Identify a tensor's memory without keeping it alive."""
    return Storage(tensor.untyped_storage()) if tensor.layout is torch.strided else None


def window_of(tensor: Tensor) -> tuple[int, tuple[tuple[int, int], ...]]:
    """Return the offset, and the length and stride of each axis."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()), tuple((n, step if n > 1 else 0) for n, step in axes)


def _entries(tensor: Tensor) -> Hashable:
    offset, axes = window_of(tensor)
    return tensor.dtype, offset, tuple(axis for axis in axes if axis[0] != 1)


class Terms:
    """Numbers the terms of several runs, so that equal terms get equal numbers."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        # The storages that depend on the input of any run.
        self.varying: set[Storage | None] = set()
        self._hashes: dict[Storage | None, dict[Hashable, str]] = {}

    def number(self, *term: Hashable) -> int:
        return self.numbers.setdefault(term, len(self.numbers))

    def value_of(self, tensor: Tensor) -> str:
        """Hash a constant's entries, once for as long as nothing writes to it."""
        if (storage := storage_of(tensor)) is None:
            return self.value_of(tensor.to_dense())
        known, key = self._hashes.setdefault(storage, {}), (_entries(tensor), tensor.is_conj())
        if key not in known:
            entries = tensor.detach().resolve_conj().resolve_neg().flatten()
            known[key] = fingerprint(entries.clone(memory_format=torch.contiguous_format))
        return known[key]

    def written(self, storage: Storage | None) -> None:
        self._hashes.pop(storage, None)


class Recorder(TorchDispatchMode):
    """Records one run. ``note`` is told of whatever a term cannot express."""

    def __init__(self, terms: Terms, inputs: Tensor, note: Callable[[str], None]) -> None:
        super().__init__()
        self.terms, self.note = terms, note
        self.contents: dict[Storage | None, int] = {}
        # Each operation on the input: its term, its name, and whether some values make it fail.
        self.steps: list[tuple[int, str, bool]] = []
        self.writes: list[Storage | None] = []
        # An error of our own, which must not pass for the model's, nor be hidden by it.
        self.fault: Exception | None = None
        self._kernel_error: Exception | None = None
        self._hold(inputs, terms.number("input"))

    def varies(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self.contents

    def term_of(self, tensor: Tensor) -> int:
        """Return the number of a result's entries in order, whatever axes of length 1 it has."""
        return self.terms.number(self._content(tensor), _entries(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._record(func, args, kwargs or {})
        except Exception as error:
            if error is not self._kernel_error:
                self.fault = error
            raise

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except Exception as error:
            self._kernel_error = error
            raise

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func._schema.name.removeprefix("aten::")
        if name.endswith("_like") or name.startswith(("new_", "empty")):
            made = self._run(func, args, kwargs)
            return made.zero_() if "empty" in name else made
        given = named_arguments(func, args, kwargs)
        operands = tensors_in(args, kwargs)
        targets = tensors_in(
            [
                given[a.name]
                for a in func._schema.arguments
                if a.alias_info and a.alias_info.is_write
            ]
        )
        storages = [storage_of(each) for each in operands]
        if any(each in self.terms.varying and each not in self.contents for each in storages):
            self.note(refusals.REMEMBERS)
        self.writes += map(storage_of, targets)
        varies = any(each in self.contents for each in storages)
        if varies and name in REBINDS:
            self.note(refusals.REBINDS.format(name=name))
        if func.is_view or has_tag(func, torch.Tag.inplace_view):
            return self._run(func, args, kwargs)
        if varies:
            self._check(func, name, given, operands, targets)
            term = self._term(func, name, given, targets)
            whole = any(self.varies(each) and not each.is_floating_point() for each in operands)
            indexes = whole and not has_tag(func, torch.Tag.pointwise) and name != "_to_copy"
            self.steps.append((term, name, indexes or any(w in name for w in FAILS_ON_VALUES)))
        for target in targets:
            self.terms.written(storage_of(target))
        result = self._run(func, args, kwargs)
        if varies:
            fresh = [each for each in tensors_in(result) if storage_of(each) not in storages]
            for place, tensor in enumerate(targets + fresh):
                self._hold(tensor, self.terms.number(term, place, _entries(tensor)))
        return result

    def _check(
        self,
        func: Any,
        name: str,
        given: dict[str, Any],
        operands: list[Tensor],
        targets: list[Tensor],
    ) -> None:
        if has_tag(func, torch.Tag.data_dependent_output):
            self.note(refusals.READS_VALUES)
        if has_tag(func, torch.Tag.dynamic_output_shape):
            masks = [each for each in tensors_in(given.get("indices")) if each.element_size() == 1]
            if name != "index" or any(map(self.varies, masks)):
                self.note(refusals.SELECTS)
        entrywise = has_tag(func, torch.Tag.pointwise) or name == "copy_"
        for target in targets:
            others = [each for each in operands if storage_of(each) == storage_of(target)]
            others.pop(next(place for place, each in enumerate(others) if each is target))
            for other in others:
                in_step = entrywise and window_of(other) == window_of(target)
                if not in_step and _overlap(target, other):
                    self.note(refusals.OVERLAPS)

    def _term(self, func: Any, name: str, given: dict[str, Any], targets: list[Tensor]) -> int:
        from_right = has_tag(func, torch.Tag.pointwise) or name in ALONG_AXES
        if from_right and given.get("dim") is not None:
            rank = max(1, *(each.ndim for each in tensors_in(list(given.values()))))
            axes = given["dim"] if isinstance(given["dim"], list) else [given["dim"]]
            given = given | {"dim": [axis % rank - rank for axis in axes]}

        def described(value: Any) -> Hashable:
            if isinstance(value, list | tuple):
                return tuple(map(described, value))
            if not isinstance(value, Tensor):
                return repr(value)
            sides = tuple(value.shape)
            while from_right and sides[:1] == (1,):
                sides = sides[1:]
            return sides, self.term_of(value) if self.varies(value) else self.terms.value_of(value)

        # A write leaves the rest of its storage as it was.
        before = [self._content(each) for each in targets]
        return self.terms.number(func, described(list(given.values())), *before)

    def _content(self, tensor: Tensor) -> Hashable:
        if self.varies(tensor):
            return self.contents[storage_of(tensor)]
        return self.terms.value_of(tensor.as_strided([_capacity(tensor)], [1], 0))

    def _hold(self, tensor: Tensor, term: int) -> None:
        if (storage := storage_of(tensor)) is None:
            self.note("makes a sparse tensor from the input, which has no rule")
            return
        self.contents[storage] = term
        self.terms.varying.add(storage)


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.element_size() != second.element_size():
        return True
    marks = torch.zeros(_capacity(first), dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
