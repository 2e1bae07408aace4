"""The keys of ``[threat]`` that speak of columns: frozen, scale, limits and categories."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from margrave.core.columns import Column
from margrave.core.errors import InputError, suggestion
from margrave.core.text import first_few
from margrave.recipes.schema import ColumnKeys
from margrave.threats.rules import Rule, Rules
from margrave.threats.threat import Threat

MOST_LISTED = 20


def with_rules(
    threat: Threat,
    keys: ColumnKeys,
    shape: tuple[int, ...],
    columns: Sequence[Column] | None = None,
    names: Sequence[str] | None = None,
) -> Threat:
    """Return ``threat`` with what the user says of columns laid over the rules that it has.

    A threat without rules gets those of ``columns``. Without them, the first axis of an input
    holds plain numbers, which go by ``names`` or else by their position from 0.
    """
    if columns is None and not keys.are_given:
        return threat
    rules = threat.rules or Rules(_rules_of(shape, columns, names), shape[0], usual=threat.scale)
    by_name = {rule.name: rule for rule in rules.columns}

    def change(key: str, name: str, **changes: Any) -> None:
        by_name[name] = replace(_named(by_name, key, name), **changes)

    if keys.frozen is not None:
        by_name = {name: replace(rule, frozen=False) for name, rule in by_name.items()}
        for name in keys.frozen:
            change("frozen", str(name), frozen=True)
    for name, unit in (keys.scale or {}).items():
        change("scale", name, unit=unit)
    for name, limits in (keys.limits or {}).items():
        change("limits", name, limits=None if limits == ("-inf", "inf") else limits)
        if by_name[name].kind == "date" and "%" in str(limits):
            raise InputError(f"{name!r} holds dates, so give threat.limits.{name} in days.")
    count = rules.categories if keys.categories is None else keys.categories
    rules = replace(rules, columns=tuple(by_name.values()), categories=count)
    if keys.categories and not rules.swappable:
        raise InputError(
            f"threat.categories = {count}, but there is no categorical column that is not frozen."
        )
    return _under(threat, rules, shape)


def rescaled(threat: Threat, scale: Any, shape: tuple[int, ...]) -> Threat:
    """Return ``threat`` with another scale for the columns that have no unit of their own."""
    if threat.rules is None:
        return replace(threat, scale=scale)
    return _under(threat, replace(threat.rules, usual=scale), shape)


def _under(threat: Threat, rules: Rules, shape: tuple[int, ...]) -> Threat:
    if not rules.swappable and not any(r.moves for r in rules.columns):
        raise InputError(
            "The threat freezes everything, so nothing could be attacked or proved. Free a column "
            "in threat.frozen or threat.limits, or let categories change with threat.categories=1."
        )
    return replace(threat, scale=rules.scale(len(shape)), rules=None if rules.are_idle else rules)


def _rules_of(
    shape: tuple[int, ...], columns: Sequence[Column] | None, names: Sequence[str] | None
) -> tuple[Rule, ...]:
    if columns is not None and len(shape) == 1:
        rules = [Rule.of(column) for column in columns]
    else:
        names = names if names and len(shape) == 1 else [str(each) for each in range(shape[0])]
        rules = [Rule(name, (place,)) for place, name in enumerate(names)]
    # A second column of one name is "name (2)", or a setting for the first would lose it.
    named: dict[str, Rule] = {}
    for rule in rules:
        name, number = rule.name, 1
        while name in named:
            name = f"{rule.name} ({(number := number + 1)})"
        named[name] = replace(rule, name=name)
    return tuple(named.values())


def _named(rules: Mapping[str, Rule], key: str, name: str) -> Rule:
    if name not in rules:
        raise InputError(
            f"threat.{key} names {name!r}, which is no column or channel of the model's input."
            f"{suggestion(name, rules)} Choices: {first_few(list(rules), MOST_LISTED)}."
        )
    if key != "frozen" and rules[name].is_categorical:
        raise InputError(
            f"threat.{key} is for numbers, and {name!r} holds categories. "
            "Use threat.categories and threat.frozen."
        )
    return rules[name]
