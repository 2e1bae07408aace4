"""One ATen call, and the rules that turn each family of calls into nodes of the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from margrave.graph.signals import Builder, Refusal, Signal
from margrave.graph.table import OPERATORS, registering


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


# A rule returns the operation's result as signals, or raises Refusal.
Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}
rule = partial(registering, RULES)


def rule_for(name: str) -> Rule | None:
    facts = OPERATORS.get(name)
    return RULES.get(facts.family) if facts and facts.is_aten else None
