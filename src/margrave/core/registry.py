"""Named families of definitions, whose keyword-only arguments are recipe keys."""

import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Generic, TypeVar

from margrave.core.errors import unknown
from margrave.core.settings import Definition, checked_options

Product = TypeVar("Product")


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
