"""The .pt2 format: a torch.export program, which ``torch.export.load`` runs on its own."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves

from margrave.exporting.freezing import FrozenFourier
from margrave.graph import fourier
from margrave.models.foreign.about import KEY


@dataclass(frozen=True)
class _StoredWindow(fourier.Window):
    stored: tuple[Tensor, Tensor]

    def matrices(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return self.stored


class Fourier(FrozenFourier):
    """A Fourier layer as real matrix products, with its transforms stored."""

    across: Tensor
    down: Tensor

    def __init__(self, kind: str, weight: Tensor, window: fourier.Window) -> None:
        super().__init__(kind, weight, window)
        for name, matrix in zip(("across", "down"), window.matrices(weight), strict=True):
            self.register_buffer(name, matrix.clone())

    def forward(self, images: Tensor) -> Tensor:
        stored = _StoredWindow(**vars(self.window), stored=(self.across, self.down))
        return getattr(fourier, self.kind)(images, self.weight, stored).contiguous()


def with_any_batch(model: nn.Module, examples: Tensor) -> ExportedProgram:
    return torch.export.export(model, (examples,), dynamic_shapes=({0: Dim.DYNAMIC},), strict=False)


def write(
    program: ExportedProgram, outputs: list[str], metadata: str, scratch: Path, path: Path
) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would ship the paths of this machine.
    # Torch's own writer aborts the process when a disk is full, so it gets only memory.
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={f"{KEY}.json": metadata})
    scratch.write_bytes(content.getbuffer())


def as_module(path: Path, shape: tuple[int, ...]) -> nn.Module:
    return torch.export.load(path).module()


def opened(path: Path) -> Callable[[Tensor], list[Tensor]]:
    module = torch.export.load(path).module()
    return lambda inputs: tree_leaves(module(inputs))
