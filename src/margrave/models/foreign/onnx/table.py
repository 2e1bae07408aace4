"""The table of ONNX operators.

An operator is a function that takes the node's inputs in order and its attributes by name, so
one signature serves the opsets in which, say, ``axes`` moved from one to the other. The signature
says all that is implemented, and the rest is refused, never ignored:

- An input or attribute needs a parameter. One annotated as a tensor gets a tensor on the model's
  device, and the others get Python numbers and lists.
- A parameter annotated with ``Literal`` takes only those values.
- An output that the graph uses must be returned.

A function may also ask, by keyword, for the ``opset``, the number of the node's ``outputs``, the
``device``, and the ``input_type`` of its first input.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

Definition = TypeVar("Definition", bound=Callable[..., Any])
Flag = Literal[0, 1]
# An operand that may come as a Python number, which is how torch code would have written it.
Operand = Tensor | float

ML = "ai.onnx.ml"
# For each domain, the last opset whose definitions these functions were compared with.
NEWEST_OPSETS = {"": 29, ML: 5}

# By their numbers in onnx.TensorProto.
FLOAT_TYPES = {1: "float32", 10: "float16", 11: "float64"}
TYPES = FLOAT_TYPES | {2: "uint8", 3: "int8", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}

OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        OPERATORS.update(dict.fromkeys(names, definition))
        return definition

    return register


def expect(attribute: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise NotImplementedError(f"{attribute}={value} is not supported")


def refuse_if(condition: object, form: str) -> None:
    if condition:
        raise NotImplementedError(f"{form} is not supported")


def torch_type(dtype: np.dtype) -> torch.dtype:
    expect("type", dtype.name, *TYPES.values())
    return getattr(torch, dtype.name)


def tensor_of(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch_type(array.dtype), device="cpu")
