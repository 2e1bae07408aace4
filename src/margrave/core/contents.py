"""Describe Python values by their content alone: no addresses, devices or file names."""

import functools
import hashlib
import types
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from margrave.core.tensors import raw_bytes

_PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, range, type(...))
_TORCH_PLAIN = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# _margrave_seen names the examples that trained a model, which is no part of what it computes.
_BOOKKEEPING = {*vars(nn.Module()), "_margrave_seen", "_margrave_about"} - {
    "_parameters",
    "_buffers",
    "_modules",
}
# Far enough for any setting, and it keeps a logger or a trainer from dragging in the process.
_DEEPEST_OBJECT = 4


def digest(parts: Iterable[Any]) -> str:
    """Hash plain values, such as those that ``contents`` returns, into 32 hexadecimal digits."""
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:32]


def is_users(definition: Any) -> bool:
    """Tell whether a class or a function comes from outside margrave, PyTorch and Python."""
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return package not in ("margrave", "torch", "numpy", "builtins")


def tensor_contents(tensor: Tensor) -> tuple[Any, ...]:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    # A copy where needed: a single entry counts as contiguous whatever its stride.
    flat = plain.resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    values = hashlib.sha256(raw_bytes(flat)).hexdigest() if flat.numel() else ""
    return str(tensor.dtype), tuple(tensor.shape), values


def contents(value: Any, numbers: Mapping[Tensor, int] | None = None) -> Any:
    """Return nested tuples of plain values. A tensor among ``numbers`` stands as its number."""
    seen: dict[int, Any] = {}

    def describe(value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            if numbers is not None and value in numbers:
                return "tensor", numbers[value]
            return "lazy" if nn.parameter.is_lazy(value) else tensor_contents(value)
        if isinstance(value, np.ndarray | np.generic):
            listed = value.tolist() if value.dtype == object else value.tobytes()
            return str(value.dtype), value.shape, digest([describe(listed, depth)])
        if isinstance(value, _PLAIN + _TORCH_PLAIN):
            return repr(value)
        if isinstance(value, slice):
            return "slice", describe((value.start, value.stop, value.step), depth)
        if isinstance(value, tuple):
            return tuple(describe(each, depth) for each in value)
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(each, depth)) for each in value)
        if id(value) in seen:
            return "again"
        seen[id(value)] = value
        if isinstance(value, list):
            return tuple(describe(each, depth) for each in value)
        if isinstance(value, Mapping):
            return tuple(describe(each, depth) for each in value.items())
        if isinstance(value, nn.Module):
            return describe(_of_module(value), depth)
        return describe(_of_object(value), depth + 1) if depth < _DEEPEST_OBJECT else None

    return describe(value, 0)


def _of_module(module: nn.Module) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "code", None), list(module.children()), module.state_dict()
    settings = {key: each for key, each in vars(module).items() if key not in _BOOKKEEPING}
    hooks = [list(getattr(module, name).values()) for name in _HOOKS]
    return type(module), settings, hooks


def _of_object(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType) and is_users(value):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        closed = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
        return value.__code__, value.__defaults__, value.__kwdefaults__, closed, named
    if isinstance(value, type) and is_users(value):
        members = [each for kind in value.__mro__ if is_users(kind) for each in vars(kind).items()]
        return [each for each in members if each[0] == "__call__" or not each[0].startswith("__")]
    if isinstance(value, type | types.ModuleType) or hasattr(value, "__name__"):
        # Our own names are left out, so that renaming a class changes no identity.
        is_ours = str(getattr(value, "__module__", "")).startswith("margrave.")
        return None if is_ours else str(value.__name__)
    if isinstance(value, torch.ScriptObject) and value._has_method("__getstate__"):  # type: ignore[attr-defined]
        return value.__getstate__()
    return type(value), getattr(value, "__dict__", None)


_EMPTY_CELL = types.CellType()
