"""ONNX operators that slide a window: convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import Flag, expect, operator, refuse_if

Sides = list[int] | None
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def torch_order(pads: Sequence[int]) -> list[int]:
    """ONNX lists all starts and then all ends; torch lists pairs from the last axis back."""
    axes = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(axes)) for end in (0, axes)]


@dataclass(frozen=True)
class Window:
    """A window's attributes with their defaults filled in, and its padding made explicit."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    ceil_mode: bool = False

    @property
    def axes(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def starts(self) -> list[int]:
        return self.pads[: self.axes]

    @property
    def is_symmetric(self) -> bool:
        return self.starts == self.pads[self.axes :]

    @property
    def suits_torch_pooling(self) -> bool:
        """Torch's pools pad alike at both ends, and by at most half their kernel."""
        small = all(2 * p <= k for p, k in zip(self.starts, self.kernel, strict=True))
        return self.is_symmetric and small

    def covering_pads(self, x: Tensor) -> list[int]:
        """Return pads under which the last window ends inside, with ``ceil_mode`` too."""
        ends = self.pads[self.axes :]
        for axis, (span, stride) in enumerate(zip(self.spans, self.strides, strict=True)):
            filled = self.starts[axis] + x.shape[2 + axis]
            last_start = -(-(filled + ends[axis] - span) // stride) * stride
            # ONNX drops a window that would start in the padding at the end.
            if self.ceil_mode and last_start < filled:
                ends[axis] = last_start + span - filled
        return self.starts + ends


def _window(
    x: Tensor, kernel: Sequence[int], auto_pad: str, strides: Sides, dilations: Sides, pads: Sides
) -> Window:
    axes = x.ndim - 2
    expect("the number of axes of a window", len(kernel), *{axes} & {1, 2, 3})
    refuse_if(min(pads or [0]) < 0, "negative padding")
    refuse_if(auto_pad != "NOTSET" and any(pads or ()), f"padding with auto_pad={auto_pad}")
    return Window(
        list(kernel), strides or [1] * axes, dilations or [1] * axes, pads or [0, 0] * axes
    )


def _placed(x: Tensor, window: Window, auto_pad: str, ceil_mode: int = 0) -> Window:
    """Apply ``auto_pad`` and ``ceil_mode`` to the window of a convolution or a pool."""
    pads = window.pads
    if auto_pad == "VALID":
        refuse_if(ceil_mode, "ceil_mode with auto_pad=VALID")
    elif auto_pad != "NOTSET":
        geometry = zip(x.shape[2:], window.spans, window.strides, strict=True)
        totals = [(-(-n // stride) - 1) * stride + span - n for n, span, stride in geometry]
        if min(totals) < -1:
            # Some runtimes then centre the windows, and others start at the first pixel.
            raise NotImplementedError(f"auto_pad={auto_pad} is ambiguous with strides this long")
        pads, ceil_mode = _shared(totals, auto_pad), 0
    return replace(window, pads=pads, ceil_mode=bool(ceil_mode))


def _shared(totals: Sequence[int], auto_pad: str) -> list[int]:
    """Share each axis's padding between its two ends."""
    totals = [max(0, total) for total in totals]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if auto_pad == "SAME_UPPER" else more + less


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sides = None,
    group: int = 1,
    kernel_shape: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    expect("kernel_shape", kernel_shape, None, list(weight.shape[2:]))
    window = _placed(x, _window(x, weight.shape[2:], auto_pad, strides, dilations, pads), auto_pad)
    if not window.is_symmetric:
        x = F.pad(x, torch_order(window.pads))
    own = window.starts if window.is_symmetric else [0] * window.axes
    convolve = getattr(F, f"conv{window.axes}d")
    return convolve(x, weight, bias, window.strides, own, window.dilations, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sides = None,
    group: int = 1,
    kernel_shape: Sides = None,
    output_padding: Sides = None,
    output_shape: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
    *,
    opset: int,
) -> Tensor:
    expect("kernel_shape", kernel_shape, None, list(weight.shape[2:]))
    window = _window(x, weight.shape[2:], auto_pad, strides, dilations, pads)
    axes, extra = window.axes, output_padding or [0] * window.axes
    if output_shape or auto_pad.startswith("SAME"):
        # Opset 11 swapped the ends of an odd padding.
        refuse_if(opset < 11, "output_shape or auto_pad before opset 11")
        geometry = list(zip(x.shape[2:], window.strides, window.spans, extra, strict=True))
        full = [(n - 1) * stride + span + more for n, stride, span, more in geometry]
        wanted = output_shape or [n * stride for n, stride, _, _ in geometry]
        totals = [have - want for have, want in zip(full, wanted, strict=True)]
        refuse_if(min(totals) < 0, "an output that needs negative pads")
        window = replace(window, pads=_shared(totals, auto_pad))
    own = window.starts if window.is_symmetric else 0
    convolve = getattr(F, f"conv_transpose{axes}d")
    result = convolve(x, weight, bias, window.strides, own, extra, group, window.dilations)
    return result if window.is_symmetric else F.pad(result, [-p for p in torch_order(window.pads)])


def _pool_window(
    x: Tensor,
    kernel: list[int],
    auto_pad: str,
    ceil_mode: int,
    dilations: Sides,
    pads: Sides,
    strides: Sides,
) -> Window:
    window = _placed(x, _window(x, kernel, auto_pad, strides, dilations, pads), auto_pad, ceil_mode)
    outside = any(pad >= span for pad, span in zip(window.pads, 2 * window.spans, strict=True))
    refuse_if(outside, "padding as long as the window")
    if auto_pad.startswith("SAME"):
        # Runtimes differ on whether the dilation counts in the padding.
        refuse_if(max(window.dilations) > 1, f"dilation with auto_pad={auto_pad}")
    return window


@operator("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Sides = None,
    pads: Sides = None,
    storage_order: Flag = 0,
    strides: Sides = None,
) -> Tensor:
    """``storage_order`` concerns only the second output, which is refused."""
    window = _pool_window(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    pool = getattr(F, f"max_pool{window.axes}d")
    if window.suits_torch_pooling:
        settings = (window.strides, window.starts, window.dilations, window.ceil_mode)
        return pool(x, window.kernel, *settings)
    amounts = torch_order(window.covering_pads(x))
    # A copy of the edge changes no maximum of adjacent pixels and, unlike -inf, is finite.
    adjacent = max(window.dilations) == 1
    x = F.pad(x, amounts, "replicate") if adjacent else F.pad(x, amounts, value=-math.inf)
    return pool(x, window.kernel, window.strides, 0, window.dilations)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Sides = None,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    window = _pool_window(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    if window.suits_torch_pooling and max(window.dilations) == 1:
        settings = (window.strides, window.starts, window.ceil_mode, bool(count_include_pad))
        return getattr(F, f"avg_pool{window.axes}d")(x, window.kernel, *settings)
    covering = window.covering_pads(x)
    means = _means(x, window, covering)
    if count_include_pad:
        # Runtimes differ on whether what ceil_mode adds to the pads counts too.
        refuse_if(covering != window.pads, "ceil_mode with count_include_pad and these windows")
        return means
    return means / _means(x.new_ones((1, 1, *x.shape[2:])), window, covering)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Sides = None,
    p: float = 2,
    pads: Sides = None,
    strides: Sides = None,
) -> Tensor:
    window = _pool_window(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    padded = F.pad(x, torch_order(window.covering_pads(x)))
    means = _means((padded if p == 2 else padded.abs()) ** p, window, [])
    return (means * math.prod(window.kernel)) ** (1 / p)


def _means(x: Tensor, window: Window, pads: list[int]) -> Tensor:
    """Average over each window, with zeros for the pads."""
    x = F.pad(x, torch_order(pads)) if any(pads) else x
    if max(window.dilations) == 1:
        return getattr(F, f"avg_pool{window.axes}d")(x, window.kernel, window.strides)
    channels = x.shape[1]
    weight = x.new_full((channels, 1, *window.kernel), 1 / math.prod(window.kernel))
    convolve = getattr(F, f"conv{window.axes}d")
    return convolve(x, weight, None, window.strides, 0, window.dilations, channels)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return getattr(F, f"max_pool{x.ndim - 2}d")(x, list(x.shape[2:]))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)
