"""The architectures that a recipe can name and that a run folder can rebuild."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import nn

from margrave.core import plugins
from margrave.core.errors import InputError
from margrave.core.registry import Registry

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])

ARCHITECTURES: Registry[nn.Module] = Registry("model", "margrave.models")


def architecture(name: str) -> Callable[[Factory], Factory]:
    """Register ``factory(input_shape, classes, *, options)``.

    Its models carry a ``blueprint``: the JSON values that rebuild them, defaults included, so
    that a stored run outlives a change of default.
    """

    def register(factory: Factory) -> Factory:
        @wraps(factory)
        def build(input_shape: tuple[int, ...], classes: int, **options: Any) -> nn.Module:
            shape = tuple(int(side) for side in input_shape)
            if classes < 2 or not shape or min(shape) < 1:
                raise InputError(f"Cannot build {name} for shape {shape} and {classes} classes.")
            call = inspect.signature(factory).bind(
                shape, classes, **ARCHITECTURES.check(name, options)
            )
            call.apply_defaults()
            with plugins.recording() as used:
                plugins.note_use(factory)
                model = factory(*call.args, **call.kwargs)
            vars(model)["blueprint"] = {
                "name": name,
                "input_shape": list(shape),
                "classes": classes,
                "options": call.kwargs,
            } | ({"plugins": sorted(used)} if used else {})
            return model

        return cast(Factory, ARCHITECTURES.register(name)(build))

    return register
