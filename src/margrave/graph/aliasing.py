"""Find in-place writes whose reach is not the same in every run.

``reshape``, ``contiguous`` and ``to`` return a view or a copy as the memory layout, the batch
size or the type decides. That is harmless until one side is written and the other is read.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from margrave.graph.nodes import tensors_in
from margrave.graph.table import names_in
from margrave.graph.terms import storage_of

DROPOUTS = names_in("dropout") - {"native_dropout"}
# What these share with their operand, they always share, and the trace knows it.
VIEWS = """
    alias broadcast_to chunk data detach diagonal expand expand_as getitem iter mT moveaxis movedim
    narrow permute select slice split split_with_sizes squeeze swapaxes swapdims T t tensor_split
    transpose unbind unflatten unfold unsqueeze view view_as view_as_complex view_as_real real imag
"""
VIEW_OR_COPY = """
    as_tensor asarray bfloat16 contiguous cpu cuda double flatten float half ravel reshape
    reshape_as to type type_as
"""
_ALWAYS_SHARE, _MAY_SHARE = DROPOUTS.union(VIEWS.split()), set(VIEW_OR_COPY.split())


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views hold. Its ``family`` may be the same memory, or copies."""

    family: list["_Memory"] = field(default_factory=list)
    made_by: str = ""
    doubt: str = ""

    def __post_init__(self) -> None:
        self.family.append(self)


class Aliases:
    """Follows the calls of one real run."""

    def __init__(self) -> None:
        self._of_tensor = WeakIdKeyDictionary()
        self._of_storage: dict[Any, _Memory] = {}

    def doubt(self, operands: list[Tensor]) -> str:
        """Name the call that leaves it open whether an earlier write reached these tensors."""
        return next((doubt for each in operands if (doubt := self._memory(each).doubt)), "")

    def follow(self, name: str, operands: list[Tensor], written: list[Any], result: Any) -> Any:
        """Note what a call wrote and what its result shares. Return the result to go on with."""
        storages = [storage_of(each) for each in operands]
        for storage in set(written).intersection(storages):
            memory = self._memory(operands[storages.index(storage)])
            for other in memory.family:
                if other is not memory:
                    other.doubt = other.doubt or memory.made_by or other.made_by
        if name in _MAY_SHARE and operands and isinstance(result, Tensor):
            source = operands[0]
            if not (name in ("reshape", "flatten") and result.shape == source.shape):
                return self._related(name, source, result)
            self._of_tensor[result] = self._memory(source)
            return result

        def followed(tensor: Tensor) -> Tensor:
            storage = storage_of(tensor)
            if storage is None or storage not in storages:
                return tensor
            source = operands[storages.index(storage)]
            if name not in _ALWAYS_SHARE and storage not in written:
                return self._related(name, source, tensor)
            self._of_tensor.setdefault(tensor, self._memory(source))
            return tensor

        if isinstance(result, Tensor):
            return followed(result)
        shares = any(storage_of(each) in storages for each in tensors_in(result))
        return tree_map_only(Tensor, followed, result) if shares else result

    def _related(self, name: str, source: Tensor, result: Tensor) -> Tensor:
        if result in self._of_tensor or result is source:
            if isinstance(source, nn.Parameter) or source.layout is not torch.strided:
                return result
            result = torch.ops.aten.alias(result)  # The two sides must be told apart.
        memory = self._of_tensor[result] = _Memory(self._memory(source).family, name)
        self._of_storage.setdefault(storage_of(result), memory)
        return result

    def _memory(self, tensor: Tensor) -> _Memory:
        if tensor not in self._of_tensor:
            # A view that no call was seen to make comes from TorchScript or an autograd Function.
            known = self._of_storage.get(storage_of(tensor))
            memory = _Memory(known.family, "a custom function") if known else _Memory()
            self._of_tensor[tensor] = memory
            self._of_storage.setdefault(storage_of(tensor), memory)
        return self._of_tensor[tensor]
