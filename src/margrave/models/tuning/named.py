"""The code that the user has named for one command or call. A stored name is never imported."""

import copy
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar

from torch import nn

from margrave.core.capturing import bound
from margrave.core.errors import InputError, warn
from margrave.models.foreign.checkpoints import call_factory
from margrave.models.foreign.loading import is_factory

_named: ContextVar[str | nn.Module | None] = ContextVar("named", default=None)


def naming(model: str | nn.Module | None) -> AbstractContextManager[None]:
    """Let runs that are opened in the block use ``model``: a factory's name, or its product."""
    return bound(_named, _named.get() if model is None else model)


def is_named(factory: str) -> bool:
    return _named.get() == factory


def named_network() -> nn.Module | None:
    """Return the named module or a new product of the named factory, if either was named."""
    named = _named.get()
    if not isinstance(named, str):
        return named
    if not is_factory(named):
        return None
    return own_copy(call_factory(named))


def warn_of_another(run: object, factory: str) -> None:
    """Code may have moved, so another name is allowed. Weights that fit do not show it the same."""
    if isinstance(named := _named.get(), str) and named != factory:
        warn(
            f"{run} began from {factory}, not {named}. If they build different networks, the "
            "figures are not those of the model that was trained."
        )


def own_copy(network: nn.Module) -> nn.Module:
    """A factory may return one object every time, whose head must then stay as it is."""
    with suppress(RuntimeError, TypeError):  # The old weight_norm cannot be copied, for example.
        return copy.deepcopy(network)
    return network


def not_named(run: object, factory: str) -> InputError:
    return InputError(
        f"{run} began from the code {factory}, which runs only if you name it: add --model "
        f'{factory}, or in Python model="{factory}".'
    )
