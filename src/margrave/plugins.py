"""What a package needs to add parts to margrave; see docs/plugins.md.

Each decorator registers a definition under a name that recipes can use. The definition's
keyword-only arguments become recipe keys, which are checked against their annotations.
"""

from collections.abc import Callable

from margrave.attacks.base import ATTACKS
from margrave.core.errors import InputError
from margrave.core.settings import Definition
from margrave.layers.base import CONVOLUTIONS, DENSE_LAYERS, Convolution, Dense
from margrave.models.registry import architecture
from margrave.objectives.step import TERMS
from margrave.optim.registry import OPTIMIZERS

__all__ = ["Convolution", "Dense", "architecture", "attack", "layer", "optimizer", "term"]


def layer(name: str) -> Callable[[Definition], Definition]:
    """Register a subclass of ``Dense`` or ``Convolution``. A family has one of each."""

    def register(kind: Definition) -> Definition:
        if not (isinstance(kind, type) and issubclass(kind, Dense | Convolution)):
            raise InputError(f"The layer {name!r} must be a subclass of Dense or Convolution.")
        (DENSE_LAYERS if issubclass(kind, Dense) else CONVOLUTIONS).register(name)(kind)
        return kind

    return register


def term(name: str) -> Callable[[Definition], Definition]:
    """Register a class or function that builds a term: a callable from a ``Step`` to a loss."""
    return TERMS.register(name)


def optimizer(name: str) -> Callable[[Definition], Definition]:
    """Register ``factory(model, *, options)``, which returns a ``torch.optim.Optimizer``."""
    return OPTIMIZERS.register(name)


def attack(name: str) -> Callable[[Definition], Definition]:
    """Register a class or function that builds an ``Attack``, for training and for audits."""
    return ATTACKS.register(name)
