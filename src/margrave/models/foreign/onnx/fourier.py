"""A Fourier layer as standard ONNX nodes, and the way back.

Bounded node by node, such a layer would lose its structure. So the reader writes the nodes anew
from what they say of themselves, and only if the file holds exactly those does it run them as the
one operator that the proofs know.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from margrave.core.extras import require
from margrave.graph.fourier import Window, frequency_count

FIRST_NODE = re.compile(r"(.+)/(reflect|multiply)_(\d{1,4})x(\d{1,4})_pad(\d{1,4})/0")
# Two machines may round a sine differently in the last place.
ROUNDING = 2e-7


@dataclass(frozen=True)
class FourierLayer:
    """``graph.fourier``'s ``kind`` on the value ``source``, with the initializer ``weight``."""

    kind: str
    size: tuple[int, int]
    padding: int
    source: str
    weight: str
    result: str

    def spelt_out(self, weight: np.ndarray) -> tuple[list[Any], dict[str, np.ndarray]]:
        """Return the nodes and the constants that they need besides the weight."""
        helper = require("onnx", "onnx").helper
        (height, width), (frequencies, channels, rank, _) = self.size, weight.shape
        prefix = f"{self.result}/{self.kind}_{height}x{width}_pad{self.padding}"
        nodes: list[Any] = []
        constants: dict[str, np.ndarray] = {}

        def node(operator: str, *inputs: Any, **attributes: Any) -> str:
            name = f"{prefix}/{len(nodes)}"
            names = [each if isinstance(each, str) else f"{name}/constant" for each in inputs]
            for each in inputs:
                if not isinstance(each, str):
                    whole = not isinstance(each, np.ndarray)
                    constants[f"{name}/constant"] = np.array(each, np.int64) if whole else each
            nodes.append(helper.make_node(operator, names, [name], name, **attributes))
            return name

        def swap_parts_and_batch(value: str, *shape: int) -> str:
            return node("Transpose", node("Reshape", value, shape), perm=[0, 2, 1, 3])

        like = torch.from_numpy(np.zeros(0, weight.dtype))
        across, down = (each.numpy() for each in self.window.matrices(like))
        kept = len(across) // 2
        value = node("Transpose", self.source, perm=[3, 2, 0, 1])
        real, imaginary = (node("Gather", self.weight, part, axis=3) for part in (0, 1))
        top = node("Concat", real, imaginary, axis=2)
        bottom = node("Concat", node("Neg", imaginary), real, axis=2)
        matrices = node("Concat", top, bottom, axis=1)
        value = node("MatMul", across, node("Reshape", value, (width, -1)))
        value = node("MatMul", down, node("Reshape", value, (kept, 2 * height, -1)))
        value = swap_parts_and_batch(value, frequencies, 2, -1, channels)
        value = node("MatMul", node("Reshape", value, (frequencies, -1, 2 * channels)), matrices)
        if self.kind == "reflect":
            value = node("MatMul", value, node("Transpose", matrices, perm=[0, 2, 1]))
        outputs = channels if self.kind == "reflect" else rank
        value = swap_parts_and_batch(value, frequencies, -1, 2, outputs)
        value = node("MatMul", down.T, node("Reshape", value, (kept, len(down), -1)))
        last = -2 * across.T if self.kind == "reflect" else across.T
        value = node("MatMul", last, node("Reshape", value, (2 * kept, -1)))
        value = node("Reshape", value, (width, height, -1, outputs))
        value = node("Transpose", value, perm=[2, 3, 1, 0])
        if self.kind == "reflect":
            node("Add", self.source, value)
        nodes[-1].output[0] = self.result
        return nodes, constants

    @property
    def window(self) -> Window:
        height, width = (side + 2 * self.padding for side in self.size)
        return Window(self.size, (height, width), self.padding)


def recognise(
    nodes: list[Any], start: int, constants: dict[str, np.ndarray]
) -> tuple[FourierLayer, int] | None:
    """Return the layer that begins at ``nodes[start]`` and its number of nodes, if one does."""
    match = FIRST_NODE.fullmatch(nodes[start].name)
    sources = [name for node in nodes[start : start + 2] for name in node.input[:1]]
    if not match or len(sources) < 2 or sources[1] not in constants:
        return None
    size, padding = (int(match[3]), int(match[4])), int(match[5])
    layer = FourierLayer(match[2], size, padding, sources[0], sources[1], match[1])
    weight = constants[layer.weight]
    if weight.ndim != 4 or weight.shape[::3] != (frequency_count(layer.window.grid), 2):
        return None
    expected, needed = layer.spelt_out(weight)
    if nodes[start : start + len(expected)] != expected:
        return None
    for name, values in needed.items():
        held = constants.get(name)
        if held is None or (held.shape, held.dtype) != (values.shape, values.dtype):
            return None
        if not np.allclose(held, values, rtol=0, atol=ROUNDING):
            return None
    return layer, len(expected)
