"""Installed packages that add parts, through the entry-point group ``margrave.plugins``."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import metadata

from margrave.core.capturing import bound
from margrave.core.errors import InputError, warn

GROUP = "margrave.plugins"

_used: ContextVar[tuple[set[str], ...]] = ContextVar("plugins_used", default=())
# The distribution of each plug-in, by the top-level package that holds its code.
_providers: dict[str, str] = {}
# Why a plug-in did not load, or None. The whole table is None until the first look.
_outcomes: dict[str, str | None] | None = None


def load() -> dict[str, str | None]:
    """Import every plug-in, once. One that fails is named, and stops only what needs it."""
    global _outcomes
    if _outcomes is None:
        _outcomes = {}
        for point in metadata.entry_points(group=GROUP):
            name = point.dist.name if point.dist else point.name
            _providers[point.module.partition(".")[0]] = name
            _outcomes.setdefault(name, None)
            try:
                point.load()
            except Exception as error:  # Its code may raise anything.
                _outcomes[name] = f"{type(error).__name__}: {error}"
                warn(f"The plug-in {name} does not load. {_outcomes[name]}")
    return _outcomes


def require(names: Iterable[str], needer: object) -> None:
    for name in names:
        if name not in load():
            raise InputError(f"{needer} needs the plug-in {name!r}, which is not installed.")
        if reason := load()[name]:
            raise InputError(f"{needer} needs the plug-in {name!r}, which does not load. {reason}")


def note_use(definition: object) -> None:
    """Tell every ``recording`` block of the plug-in that ``definition`` comes from, if any."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    if package != "margrave":
        load()
    if package in _providers:
        for names in _used.get():
            names.add(_providers[package])


@contextmanager
def recording() -> Iterator[set[str]]:
    """Collect the plug-ins whose parts are built in the block."""
    names: set[str] = set()
    with bound(_used, (*_used.get(), names)):
        yield names
