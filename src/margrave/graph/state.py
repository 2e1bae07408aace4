"""Find what a model remembers from one call to the next.

A counter or a growing list can make the thousandth call differ from the first. Whatever changes
between two equal calls is replaced by a stand-in that can be added to but not read. A model that
runs as before with it only keeps records.
"""

import io
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from margrave.graph.nodes import package_of
from margrave.graph.terms import Terms, storage_of

# Their own objects and global variables are caches, loggers and settings.
LIBRARIES = {"torch", "margrave", "numpy", "transformers", *sys.stdlib_module_names} - {"__main__"}
# Longer containers are known by their length, and deeper objects not at all.
LONGEST, DEEPEST = 10_000, 8
CONTAINERS = (dict, list, tuple, set, deque)
BOUND_CALLS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, partial)
Setter = Callable[[Any], None] | None


@dataclass(frozen=True)
class Slot:
    """A place that holds ``value``: an attribute, an item, or a variable that a function uses."""

    value: Any
    summary: Hashable
    assign: Setter


def slots_of(model: nn.Module, terms: Terms | None = None) -> dict[str, Slot]:
    """Return, by name, each slot that the model's modules and their code can reach.

    Without ``terms``, a value is summarised by its identity and not by its content.
    """
    slots: dict[str, Slot] = {}
    waiting = deque((name, module, 0) for name, module in model.named_modules())
    seen = {id(module) for module in model.modules()}
    while waiting:
        path, holder, depth = waiting.popleft()
        for name, value, assign in _members(holder):
            place = f"{path}{name}".lstrip(".")
            slots[place] = Slot(value, _summary(value, terms) if terms else id(value), assign)
            if id(value) not in seen and depth < DEEPEST:
                seen.add(id(value))
                waiting.append((place, value, depth + 1))
    return slots


def changes(before: dict[str, Slot], after: dict[str, Slot]) -> dict[str, Slot]:
    return {
        name: slot
        for name, slot in after.items()
        if name in before and before[name].summary != slot.summary
    }


def random_states() -> Hashable:
    """Summarise Python's and NumPy's shared generators, whose draws no trace shows."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *position


class WriteOnly:
    """Stands in for a counter or a log."""

    was_read = False

    def _write(self, *args: Any) -> "WriteOnly":
        return self

    def _read(self, *args: Any) -> NoReturn:
        self.was_read = True
        raise AttributeError("This value changes from call to call.")

    __add__ = __radd__ = __sub__ = __setitem__ = append = appendleft = extend = add = _write
    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __getattr__ = _read
    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __index__ = __float__ = __str__ = _read
    __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = __rsub__ = __neg__ = _read
    __eq__ = __ne__ = __hash__ = __next__ = _read


@contextmanager
def write_only(slots: dict[str, Slot]) -> Iterator[dict[str, WriteOnly]]:
    """Put a stand-in into each of the slots, and then their values back."""
    stand_ins = {name: WriteOnly() for name in slots}
    try:
        for name, slot in slots.items():
            if slot.assign is None or isinstance(slot.value, Tensor):
                stand_ins[name].was_read = True
            else:
                slot.assign(stand_ins[name])
        yield stand_ins
    finally:
        _restore(slots)


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Undo assignments: a trace leaves symbols wherever the model stores sizes or activations."""
    before = slots_of(model)
    try:
        yield
    finally:
        _restore(changes(slots_of(model), before))


def _restore(slots: dict[str, Slot]) -> None:
    for slot in slots.values():
        if slot.assign:
            slot.assign(slot.value)


def _is_users(definition: Any) -> bool:
    return package_of(getattr(definition, "__module__", None)) not in LIBRARIES


def _members(holder: Any) -> Iterator[tuple[str, Any, Setter]]:
    def items(table: Any, form: str, keys: Any) -> Iterator[tuple[str, Any, Setter]]:
        write = getattr(table, "__setitem__", None)
        return ((form.format(k), table[k], write and partial(write, k)) for k in keys)

    kind = type(holder)
    if issubclass(kind, CONTAINERS):
        if not issubclass(kind, set) and len(holder) <= LONGEST:
            keys = list(holder) if issubclass(kind, dict) else range(len(holder))
            yield from items(holder, "[{!r}]", keys)
    elif kind in BOUND_CALLS:
        for name in ("__self__", "__func__", "func", "args", "keywords"):
            yield f".{name}", getattr(holder, name, None), None
    elif kind is types.FunctionType:
        yield ".__wrapped__", getattr(holder, "__wrapped__", None), None
        if _is_users(holder):
            yield from items(vars(holder), ".{}", list(vars(holder)))
            yield from items(holder.__globals__, ": {}", _globals_of(holder))
            yield ": defaults", (holder.__defaults__, holder.__kwdefaults__), None
            for name, cell in zip(
                holder.__code__.co_freevars, holder.__closure__ or (), strict=True
            ):
                with suppress(ValueError):  # A variable that has no value yet.
                    yield f": {name}", cell.cell_contents, partial(setattr, cell, "cell_contents")
    elif issubclass(kind, type):
        for owner in filter(_is_users, holder.__mro__):
            for name, value in list(vars(owner).items()):
                if isinstance(value, property | staticmethod | classmethod):
                    yield f".{name}", getattr(value, "fget", None) or value.__func__, None  # type: ignore[union-attr]
                elif isinstance(value, types.FunctionType):
                    yield f".{name}", value, None
                elif not name.startswith("__"):
                    yield f".{name}", value, partial(setattr, owner, name)
    elif issubclass(kind, nn.Module | types.SimpleNamespace) or (
        _is_users(kind) and kind is not types.ModuleType
    ):
        attributes = getattr(holder, "__dict__", {})
        yield from items(attributes, ".{}", [key for key in attributes if key != "_modules"])
        yield ".__class__", kind, None


def _globals_of(function: types.FunctionType) -> list[str]:
    codes, names = [function.__code__], set[str]()
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, type(code))]
    return sorted(names & function.__globals__.keys())


def _summary(value: Any, terms: Terms) -> Hashable:
    kind = type(value)
    if issubclass(kind, Tensor):
        if storage_of(value) in terms.varying:
            return "an activation"  # The recorder notices if a later run reads it.
        return tuple(value.shape), terms.value_of(value)
    if issubclass(kind, CONTAINERS):
        return kind, len(value)
    if issubclass(kind, int | float | complex | str | bytes | np.generic):
        return repr(value)
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
        return object()  # Its place cannot be read, so it counts as changed.
    if issubclass(kind, np.ndarray):
        return value.shape, hash(value.tobytes())
    if kind is np.random.Generator:
        return repr(value.bit_generator.state)
    if issubclass(kind, np.random.Generator | np.random.RandomState | random.Random):
        return repr(value.__getstate__())
    if kind is torch.Generator:
        return terms.value_of(value.get_state())
    return id(kind)
