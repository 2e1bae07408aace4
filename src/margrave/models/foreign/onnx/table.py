"""The table of ONNX operators.

An operator is a function that takes the node's inputs in order and its attributes by name, so
one signature serves the opsets in which, say, ``axes`` moved from one to the other. Parameters
annotated as tensors get tensors, and the others get Python numbers and lists. An attribute that
the function does not name is refused, never ignored.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Definition = TypeVar("Definition", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        OPERATORS.update(dict.fromkeys(names, definition))
        return definition

    return register


def expect(attribute: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise NotImplementedError(f"{attribute}={value} is not supported")
