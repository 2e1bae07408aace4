"""The allow-list: a rule for each ATen operation, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from margrave.core.registry import Registry
from margrave.graph.signals import Builder, Refusal, Signal

RULES: Registry[Any] = Registry("operation", "margrave.graph.rules")


@dataclass(frozen=True)
class Call:
    """One operation of the model: its arguments under their schema names, defaults filled in."""

    graph: Builder
    name: str
    target: Callable[..., Any]
    arguments: dict[str, Any]
    dtype: torch.dtype | None
    device: torch.device | None

    def __getitem__(self, key: str) -> Any:
        return self.arguments[key]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.arguments.get(key)
        return default if value is None else value

    @property
    def signal(self) -> Signal:
        """The first argument, which must be the only one that depends on the input."""
        first, *rest = self.arguments.values()
        if not isinstance(first, Signal) or any(isinstance(each, Signal) for each in rest):
            raise Refusal(
                f"{self.name} has weights or settings that depend on the input; make them fixed"
            )
        return first

    def on(self, first: Any, **changes: Any) -> Any:
        """Run the operation itself on another first argument."""
        return self.target(**{**self.arguments, next(iter(self.arguments)): first, **changes})


def rule(*names: str) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    """Register a function that returns the operation's result as signals, or raises Refusal."""

    def register(translate: Callable[[Call], Any]) -> Callable[[Call], Any]:
        for name in names:
            RULES.register(name)(translate)
        return translate

    return register
