"""Named families of definitions, whose keyword-only arguments are recipe keys."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from types import GenericAlias
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from margrave.core.errors import InputError, unknown
from margrave.core.schema import reason_of, with_fractions

Product = TypeVar("Product")
Definition = TypeVar("Definition", bound=Callable[..., Any])


class Registry(Generic[Product]):
    """A table of the classes and functions that the modules of one package register."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self._package = package
        self._entries: dict[str, Callable[..., Product]] = {}

    def register(self, name: str) -> Callable[[Definition], Definition]:
        def add(definition: Definition) -> Definition:
            self._entries[name] = definition
            return definition

        return add

    def names(self) -> list[str]:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        return sorted(self._entries)

    def __getitem__(self, name: str) -> Callable[..., Product]:
        if name not in self._entries and name not in self.names():
            raise unknown(self.kind, name, self._entries)
        return self._entries[name]

    def name_of(self, definition: object) -> str | None:
        return next((name for name, entry in self._entries.items() if entry is definition), None)

    def check(self, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return checked_options(self[name], options, f"{self.kind} {name!r}")

    def build(self, name: str, /, *arguments: Any, **options: Any) -> Product:
        return self[name](*arguments, **self.check(name, options))


def keys_of(definition: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the keyword-only arguments of ``definition``, which are its recipe keys."""
    parameters = inspect.signature(definition, eval_str=True).parameters
    return {key: each for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def checked_options(
    definition: Callable[..., Any], options: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    """Check ``options`` against the names and types of ``definition``'s keyword-only arguments."""
    keys = keys_of(definition)
    checked = {}
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    for key, value in options.items():
        if key not in keys:
            raise unknown(f"key for {owner}:", key, keys)
        try:
            # The tuple lets one config serve dataclasses too, which refuse one of their own.
            kind: Any = GenericAlias(tuple, keys[key].annotation)
            validate = TypeAdapter(kind, config=config).validate_python
            (checked[key],) = with_fractions(validate, (value,))
        except ValidationError as error:
            reason = reason_of(error.errors()[0])
            raise InputError(f"Bad value {value!r} for {key} of {owner}: {reason}.") from None
    for key, parameter in keys.items():
        if parameter.default is parameter.empty and key not in options:
            raise InputError(f"The {owner} needs the key {key!r}.")
    return checked
