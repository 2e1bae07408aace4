"""Tell margrave's own layers that a model is being captured for a proof.

They then run the operators that proofs know, in place of their faster forms. The user's code
gets no such sign, so that its trace is of what it always runs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_tracing: ContextVar[bool | None] = ContextVar("tracing", default=None)


@contextmanager
def bound(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value for the length of a ``with`` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def capturing(*, tracing: bool) -> AbstractContextManager[None]:
    """Mark a trace, or with ``tracing=False`` a real run that is compared with one."""
    return bound(_tracing, tracing)


def is_captured() -> bool:
    """Tell whether a layer must run the operators that proofs and exports know."""
    return torch.compiler.is_exporting() or (
        not torch.compiler.is_compiling() and _tracing.get() is not None
    )


def is_traced() -> bool:
    """Tell whether tensors may be stand-ins without values, which no cache may keep."""
    return torch.compiler.is_compiling() or bool(_tracing.get())
