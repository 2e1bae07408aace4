"""Pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.core.tensors import per_axis
from margrave.graph.maps import Dense
from margrave.graph.operators import Affine, Pool
from margrave.graph.rules.activations import extreme_of_two
from margrave.graph.rules.arithmetic import affine, reduced_last
from margrave.graph.rules.calls import Call, rule
from margrave.graph.signals import Builder, Refusal, Signal, for_one_example, owners

LONGEST_AXIS = 8192
ENTRIES_AT_ONCE = 2**22
# The coefficients are read off PyTorch's own float64 sums, so they carry those sums' rounding.
MEASURED_DRIFT = 2**13


def _axes(call: Call) -> int:
    return next(axes for axes in (1, 2, 3) if f"{axes}d" in call.name)


@rule("resample")
def resample(call: Call) -> Signal:
    """These act on each axis by a matrix, which is found by running them on a basis."""
    labels, axes = call.signal.labels, _axes(call)
    size = labels.shape[-axes:]
    if max(size) > LONGEST_AXIS:
        raise Refusal(f"pools along more than {LONGEST_AXIS} points; use a strided convolution")
    flat = call.on(torch.ones(1, 1, *size, dtype=torch.float64))[0, 0]
    matrices = []
    for axis, side in enumerate(size):
        basis = torch.eye(side, dtype=torch.float64)
        stripes = basis.view(side, *[side if a == axis else 1 for a in range(axes)])
        parts = stripes.expand(side, *size).split(max(1, ENTRIES_AT_ONCE // math.prod(size)))
        first_line = (slice(None), *[slice(None) if a == axis else 0 for a in range(axes)])
        lines = torch.cat([call.on(part[None])[0][first_line].clone() for part in parts])
        # Each matrix comes out scaled by the other axes' first row sums, whose product over all
        # the axes is the first entry of flat.
        matrices.append(lines.T / (flat.flatten()[0] if axis else 1))
    second = owners(labels, axes)
    node, planes = call.graph.read(labels, second), second.numel() // 2
    for axis, matrix in enumerate(matrices):
        before, after = planes * math.prod(flat.shape[:axis]), math.prod(size[axis + 1 :])
        dense = Dense(matrix[None].contiguous(), before, after)
        node = call.graph.add(Affine(dense, drift=MEASURED_DRIFT + math.prod(size)), node)
    return call.graph.write(node, second, flat.shape)


def _windows(call: Call, result: Sequence[int]) -> Tensor:
    """Return the pixels that each output reads, as places in its plane; -1 fills the gaps."""
    axes = _axes(call)
    size = call.signal.shape[-axes:]
    windows = torch.zeros(1, 1, dtype=torch.long)
    for axis, (n, m) in enumerate(zip(size, result, strict=True)):
        outputs = torch.arange(m)[:, None]
        if "adaptive" in call.name:
            starts, ends = outputs * n // m, -(-(outputs + 1) * n // m)
            places = starts + torch.arange(int((ends - starts).max()))
            inside = places < ends
        else:
            kernel = call["kernel_size"]
            settings = (kernel, call["stride"] or kernel, call["padding"], call.get("dilation", 1))
            k, s, p, d = (per_axis(each, axes)[axis] for each in settings)
            places = outputs * s - p + d * torch.arange(k)
            inside = (places >= 0) & (places < n)
        earlier = windows[:, None, :, None]
        valid = (earlier >= 0) & inside[:, None]
        windows = torch.where(valid, earlier * n + places[:, None], -1).flatten(2).flatten(0, 1)
    return windows


def _pooled(
    graph: Builder, labels: Tensor, axes: int, windows: Tensor, power: int | None
) -> Signal:
    """Pool each block of the last ``axes`` axes into one row."""
    second = owners(labels, axes)
    plane, planes = math.prod(labels.shape[-axes:]), second.numel() // 2
    starts = plane * torch.arange(planes).view(-1, 1, 1)
    index = torch.where(windows < 0, plane * planes, windows + starts).flatten(0, 1)
    if power is None and (gaps := graph.is_minus_infinity(labels)).any():
        # No maximum takes -inf, so the windows skip it as they skip their own padding.
        spread = second.view(*second.shape, *[1] * axes).expand(labels.shape)
        skipped = F.pad(for_one_example(gaps, spread), (0, 1))
        index, labels = index.masked_fill(skipped[index], plane * planes), labels * ~gaps
    if (index == plane * planes).all(1).any():
        raise Refusal("has a window that lies wholly in the padding; use less padding")
    op = Pool(index, plane * planes, power)
    node = graph.add(op, graph.read(labels, second), size=len(index))
    return graph.write(node, second, (len(windows),))


@rule("max_pool")
def max_pool(call: Call) -> Any:
    labels, axes = call.signal.labels, _axes(call)
    probe = call.on(torch.zeros(1, 1, *labels.shape[-axes:], dtype=torch.float64))
    result = (probe if isinstance(probe, Tensor) else probe[0]).shape[2:]
    pooled = _pooled(call.graph, labels, axes, _windows(call, result), None)
    signal = Signal(pooled.labels.unflatten(-1, result))
    return signal if isinstance(probe, Tensor) else (signal, None)


def norm_pool(call: Call, power: int, factor: float) -> Signal:
    """Return ``(factor * call(x ** power)) ** (1 / power)`` for an average, a sum or a mean."""
    if call.name in ("sum", "mean"):
        rows, shape = reduced_last(call)
        width = rows.shape[-1]
        pooled = _pooled(call.graph, rows, 1, torch.arange(width)[None], power)
        weight = torch.tensor(1 / width if call.name == "mean" else 1, dtype=torch.float64)
    else:
        labels, axes = call.signal.labels, _axes(call)
        flat = call.on(torch.ones(1, 1, *labels.shape[-axes:], dtype=torch.float64))[0, 0]
        windows = _windows(call, flat.shape)
        pooled = _pooled(call.graph, labels, axes, windows, power)
        shape = (*labels.shape[:-axes], *flat.shape)
        weight = flat / (windows >= 0).sum(1).view(flat.shape)
    signal = Signal(pooled.labels.view(shape))
    return affine(call.graph, signal, (factor * weight) ** (1 / power), drift=16)


@rule("norm")
def vector_norm(call: Call) -> Signal:
    if call["ord"] != 2:
        raise Refusal("takes a norm other than l2, which has no rule yet")
    rows, shape = reduced_last(call)
    pooled = _pooled(call.graph, rows, 1, torch.arange(rows.shape[-1])[None], 2)
    return Signal(pooled.labels.view(shape))


@rule("extreme")
def extreme(call: Call) -> Any:
    if "other" in call.arguments:
        return extreme_of_two(call)
    rows, shape = reduced_last(call)
    lowest = call.name.endswith("min")
    if rows.shape[-1] == 2:
        signal = call.graph.max_and_min(*rows.unbind(-1))[lowest]
    else:
        sign = -1.0 if lowest else 1.0
        signed = affine(call.graph, Signal(rows), sign).labels
        pooled = _pooled(call.graph, signed, 1, torch.arange(rows.shape[-1])[None], None)
        signal = affine(call.graph, pooled, sign)
    signal = Signal(signal.labels.reshape(shape))
    return signal if call.name.startswith("a") else (signal, None)
