"""Named families of definitions, whose keyword-only arguments are recipe keys."""

import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Generic, TypeVar

from margrave.core import plugins
from margrave.core.errors import InputError, unknown
from margrave.core.settings import Definition, checked_options

Product = TypeVar("Product")


class Registry(Generic[Product]):
    """A table of the classes and functions that one package's modules, or plug-ins, register."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self._package = package
        self._entries: dict[str, Callable[..., Product]] = {}

    def register(self, name: str) -> Callable[[Definition], Definition]:
        def add(definition: Definition) -> Definition:
            if not definition.__module__.startswith("margrave."):
                self._import_ours()
                # A module that is imported again may replace its own definition.
                if self._entries.get(name, definition).__module__ != definition.__module__:
                    raise InputError(f"The {self.kind} name {name!r} is taken. Choose another.")
            self._entries[name] = definition
            return definition

        return add

    def names(self) -> list[str]:
        self._import_ours()
        plugins.load()
        return sorted(self._entries)

    def _import_ours(self) -> None:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")

    def __getitem__(self, name: str) -> Callable[..., Product]:
        if name not in self._entries and name not in self.names():
            raise unknown(self.kind, name, self._entries)
        return self._entries[name]

    def name_of(self, definition: object) -> str | None:
        return next((name for name, entry in self._entries.items() if entry is definition), None)

    def check(self, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return checked_options(self[name], options, f"{self.kind} {name!r}")

    def build(self, name: str, /, *arguments: Any, **options: Any) -> Product:
        plugins.note_use(self[name])
        return self[name](*arguments, **self.check(name, options))
