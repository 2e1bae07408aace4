"""Arithmetic on the sizes of tensors, which stays on the host.

Sizes are NumPy arrays. So no GPU waits for them, and under torch.export, where they are arrays of
objects, the batch size stays symbolic. The functions here are twins of the operators of the same
name, and take such arrays for all inputs.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from margrave.models.foreign.onnx.layout import reshape, slice_
from margrave.models.foreign.onnx.table import FLOAT_TYPES, TYPES, expect, operator, torch_type

# Up to this many sizes are filled in on a device one by one, which needs no upload.
FEW = 16


def as_sizes(values: Any) -> np.ndarray:
    """Make an array of a twin's result, which NumPy may have turned into a single number."""
    array = np.asarray(values, None if isinstance(values, np.ndarray | np.generic) else object)
    known = array.dtype == object and all(type(each) is int for each in array.flat)
    return array.astype(np.int64) if known else array


def type_of(sizes: np.ndarray) -> torch.dtype:
    return torch.int64 if sizes.dtype == object else torch_type(sizes.dtype)


def on_device(sizes: np.ndarray, device: torch.device) -> Tensor:
    dtype, entries = type_of(sizes), sizes.ravel().tolist()
    if not 0 < len(entries) <= FEW:
        return torch.tensor(entries, dtype=dtype, device=device).view(sizes.shape)
    filled = [torch.full((), each, dtype=dtype, device=device) for each in entries]
    return torch.stack(filled).view(sizes.shape)


@operator("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> np.ndarray:
    return as_sizes(np.fromiter(x.shape[start:end], object))


@operator("Size")
def size_of(x: Tensor) -> np.ndarray:
    return as_sizes(x.numel())


def _cast(x: np.ndarray, to: int, **_: Any) -> np.ndarray:
    expect("to", to, *TYPES)
    stays_symbolic = x.dtype == object and TYPES[to] in ("int32", "int64")
    return x if stays_symbolic else x.astype(TYPES[to])


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return a / b
    # ONNX rounds towards zero, and Python down.
    return np.where((a < 0) != (b < 0), -(-a // b), a // b)


def _mod(a: np.ndarray, b: np.ndarray, fmod: int = 0) -> Any:
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _product(
    x: np.ndarray, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    chosen = _axes(axes) or (() if noop_with_empty_axes else None)
    return np.prod(x, chosen, x.dtype, keepdims=bool(keepdims))


def _split(
    x: np.ndarray, split: Any = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> list[np.ndarray]:
    lengths = [-(-x.shape[axis] // outputs)] * outputs if split is None else split
    return np.split(x, np.cumsum(lengths)[:-1], axis)


def _slice(x: np.ndarray, *inputs: Any, **attributes: Any) -> Any:
    given = (None if each is None else each.tolist() for each in inputs)
    return slice_(x, *given, **attributes)  # type: ignore[arg-type]


def _filled(shape: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    return np.full(shape.tolist(), np.float32(0) if value is None else value.reshape(()))


def _axes(axes: Sequence[int] | np.ndarray | None) -> tuple[int, ...]:
    return () if axes is None else tuple(np.ravel(axes).tolist())


# These run on the host whenever all that they take are sizes and a few whole numbers.
EAGER_TWINS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": _divide,
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(int), axis),
    "Identity": lambda x: x,
    "Mod": _mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "ReduceProd": _product,
    "Reshape": lambda x, shape, allowzero=0: reshape(x, shape.tolist(), allowzero),
    "Shape": shape_of,
    "Size": lambda x: x.size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(_axes(axes) or None),
    "Sub": np.subtract,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes)),
}
# These may build masks and other large tensors, so they run there only to work out a size.
TWINS: dict[str, Callable[..., Any]] = {
    **EAGER_TWINS,
    "Abs": np.abs,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "ConstantOfShape": _filled,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist())),
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *operands: reduce(np.maximum, operands),
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda base, exponent: np.asarray(base**exponent).astype(base.dtype),
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    "Reciprocal": np.reciprocal,
    "Round": np.round,
    "Sqrt": np.sqrt,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Where": np.where,
}


def is_eager(kind: str, attributes: dict[str, Any], constants: Sequence[np.ndarray]) -> bool:
    """Tell whether a node on sizes and these constants gives a few whole numbers."""
    few = all(each.dtype.kind == "i" and each.size <= FEW for each in constants)
    return kind in EAGER_TWINS and few and attributes.get("to") not in FLOAT_TYPES
