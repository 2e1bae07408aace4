"""Tell margrave's own layers that a model is being captured for a proof.

They then run the operators that proofs know, in place of their faster forms. The user's code
gets no such sign, so that its trace is of what it always runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_tracing: ContextVar[bool | None] = ContextVar("tracing", default=None)


@contextmanager
def capturing(*, tracing: bool) -> Iterator[None]:
    """Mark a trace, or with ``tracing=False`` a real run that is compared with one."""
    token = _tracing.set(tracing)
    try:
        yield
    finally:
        _tracing.reset(token)


def is_captured() -> bool:
    """Tell whether a layer must run the operators that proofs and exports know."""
    return torch.compiler.is_exporting() or (
        not torch.compiler.is_compiling() and _tracing.get() is not None
    )


def is_traced() -> bool:
    """Tell whether tensors may be stand-ins without values, which no cache may keep."""
    return torch.compiler.is_compiling() or bool(_tracing.get())
