"""Read a VNN-LIB file as boxes of inputs, and the outputs that would be counterexamples on each.

All numbers stay exact fractions here.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, pairwise, product
from pathlib import Path
from typing import NamedTuple

from margrave.core.errors import InputError
from margrave.verifying.expressions import Form, Refusal, forms, read_text

MOST_CASES = 10_000
# Both the comparisons after expanding "and" over "or", and the entries of all boxes and rows.
MOST_ENTRIES = 2_000_000
MOST_BITS = 2_000
LARGEST = 10**300
_NUMBER = re.compile(r"[+-]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][+-]?\d{1,3})?", re.ASCII)
_NAME = re.compile(r"[XY]_(0|[1-9]\d{0,8})", re.ASCII)
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<="}

# The coefficient of each variable. The constant has the name "".
Sum = dict[str, Fraction]


class Comparison(NamedTuple):
    """``Σ coefficient · value + constant ≤ 0``, or ``< 0``, with whole coefficients by index."""

    on_inputs: bool
    terms: tuple[tuple[int, int], ...]
    constant: Fraction
    strict: bool

    def holds(self, values: Sequence[float]) -> bool:
        total = self.constant + sum(weight * Fraction(values[at]) for at, weight in self.terms)
        return total < 0 if self.strict else total <= 0


Conjunction = tuple[Comparison, ...]


@dataclass(frozen=True)
class Case:
    """A counterexample has inputs within ``limits``, and outputs that meet one conjunction.

    ``low`` and ``high`` are the box that the limits make, with its faces.
    """

    limits: Conjunction
    low: list[Fraction]
    high: list[Fraction]
    conjunctions: list[Conjunction]

    def is_counterexample(self, inputs: Sequence[float], outputs: Sequence[float]) -> bool:
        return (
            all(map(math.isfinite, chain(inputs, outputs)))
            and any(all(each.holds(outputs) for each in case) for case in self.conjunctions)
            and all(each.holds(inputs) for each in self.limits)
        )


@dataclass(frozen=True)
class Specification:
    inputs: int
    outputs: int
    cases: list[Case]


def read_vnnlib(path: Path) -> Specification:
    try:
        return _Reader().read(read_text(path))
    except Refusal as refusal:
        raise InputError(f"{path}, {refusal}.") from None


class _Reader:
    def __init__(self) -> None:
        self.declared: dict[str, int] = {}

    def read(self, text: str) -> Specification:
        common, choices, line = list[Comparison](), list[Conjunction]([()]), 1
        for form in forms(text):
            command, arguments = _parts(form)
            if command == "assert" and len(arguments) == 1:
                found, line = self.formula(arguments[0], form.line, False), form.line
                if len(found) == 1:
                    common += found[0]
                else:
                    choices = _all_of([choices, found], line)
            elif command == "declare-const":
                self.declare(arguments, form.line)
            elif command not in _IGNORED:
                known = "(declare-const X_0 Real) or (assert FORMULA)"
                raise Refusal(form.line, f"expected {known}, but found this {command[:40]!r}")
        inputs, outputs = self.count("X", line), self.count("Y", line)
        by_box: dict[Conjunction, list[Conjunction]] = {}
        shared, always = _apart(common)
        if len(choices) * len(always) + sum(map(len, choices)) > MOST_ENTRIES:
            raise _too_many(line)
        for limits, conjunction in map(_apart, choices):
            by_box.setdefault(limits, []).append(always + conjunction)
        rows = sum(len(each) * max(1, *map(len, each)) for each in by_box.values())
        if len(by_box) * max(inputs, len(shared)) + rows * outputs > MOST_ENTRIES:
            raise _too_many(line)
        cases = (self.case(shared + limits, each, inputs) for limits, each in by_box.items())
        return Specification(inputs, outputs, [each for each in cases if each])

    def declare(self, arguments: list[Form | str], line: int) -> None:
        name = arguments[0] if arguments else None
        if not isinstance(name, str) or not _NAME.fullmatch(name) or arguments[1:] != ["Real"]:
            raise Refusal(line, "only X_0, X_1, … and Y_0, Y_1, … can be declared, each as Real")
        if name in self.declared:
            raise Refusal(line, f"{name} is declared twice")
        self.declared[name] = line

    def count(self, letter: str, line: int) -> int:
        count = sum(name[0] == letter for name in self.declared)
        for index in range(max(1, count)):
            if f"{letter}_{index}" not in self.declared:
                raise Refusal(line, f"{letter}_{index} is never declared")
        return count

    def case(self, limits: Conjunction, conjunctions: list[Conjunction], size: int) -> Case | None:
        """Return None if the box is empty."""
        lows: dict[int, Fraction] = {}
        highs: dict[int, Fraction] = {}
        for each in limits:
            ((at, sign),) = each.terms
            if sign > 0:
                highs[at] = min(-each.constant, highs.get(at, -each.constant))
            else:
                lows[at] = max(each.constant, lows.get(at, each.constant))
        if any(lows[at] > highs[at] for at in lows.keys() & highs.keys()):
            return None
        for at in range(size):
            if at not in lows or at not in highs:
                side = "upper" if at in lows else "lower"
                raise Refusal(self.declared[f"X_{at}"], f"X_{at} has no {side} bound")
        low, high = ([ends[at] for at in range(size)] for ends in (lows, highs))
        return Case(limits, low, high, conjunctions)

    def formula(self, form: Form | str, line: int, negated: bool) -> list[Conjunction]:
        """Return the conjunctions of which one must hold."""
        if isinstance(form, str):
            if form not in ("true", "false"):
                raise Refusal(line, f"expected a comparison, but found {form[:40]!r}")
            return [()] if (form == "true") != negated else []
        (operator, arguments), line = _parts(form), form.line
        if operator == "not" and len(arguments) == 1:
            return self.formula(arguments[0], line, not negated)
        if operator in ("and", "or") and arguments:
            parts, entries = [], 0
            for each in arguments:
                parts.append(self.formula(each, line, negated))
                if (entries := entries + len(parts[-1]) + sum(map(len, parts[-1]))) > MOST_ENTRIES:
                    raise _too_many(line)
        elif operator in (*_OPPOSITE, "=") and len(arguments) > 1:
            signs = ("<=", ">=") if operator == "=" else (operator,)
            parts = [
                _compared(left, _OPPOSITE[sign] if negated else sign, right, line)
                for left, right in pairwise(self.term(each, line) for each in arguments)
                for sign in signs
            ]
        else:
            known = "and, or, not, <=, >=, <, > or =, with its operands"
            raise Refusal(line, f"expected {known}, but found this {operator[:40]!r}")
        if (operator == "or") == negated:
            return _all_of(parts, line)
        if sum(map(len, parts)) > MOST_CASES:
            raise _too_many(line)
        return list(chain(*parts))

    def term(self, form: Form | str, line: int) -> Sum:
        if isinstance(form, str):
            if form in self.declared:
                return {form: Fraction(1)}
            if not _NUMBER.fullmatch(form):
                raise Refusal(line, f"{form[:40]!r} is neither a number nor a declared variable")
            return {"": _small(Fraction(form), line)}
        (operator, arguments), line = _parts(form), form.line
        if operator not in ("+", "-", "*", "/") or len(arguments) <= (operator == "/"):
            raise Refusal(line, f"expected a linear term, but found this {operator[:40]!r}")
        total, *rest = (self.term(each, line) for each in arguments)
        if operator == "-" and not rest:
            return _added({}, total, -1, line)
        if operator in "+-":
            for each in rest:
                _added(total, each, 1 if operator == "+" else -1, line)
            return total
        factor = Fraction(1)
        for each in rest:
            if operator == "*" and not any(total):
                total, each = each, total
            constant = each.get("", Fraction(0))
            if any(each) or (operator == "/" and not constant):
                raise Refusal(line, "only a product with a number, or a quotient by one, is linear")
            factor = _small(factor * constant if operator == "*" else factor / constant, line)
        return _added({}, total, factor, line)


def _parts(form: Form) -> tuple[str, list[Form | str]]:
    if not form.parts or not isinstance(form.parts[0], str):
        raise Refusal(form.line, "a bracket must begin with a word")
    return form.parts[0], form.parts[1:]


def _small(number: Fraction, line: int) -> Fraction:
    if number.denominator.bit_length() > MOST_BITS or abs(number) > LARGEST:
        raise Refusal(line, "a number is past the limit of 1e300, or of 600 decimal places")
    return number


def _added(total: Sum, other: Sum, factor: Fraction | int, line: int) -> Sum:
    for name, value in other.items():
        total[name] = _small(total.get(name, 0) + factor * value, line)
    return total


def _compared(left: Sum, sign: str, right: Sum, line: int) -> list[Conjunction]:
    lesser, greater = (left, right) if sign[0] == "<" else (right, left)
    total, strict = _added(dict(lesser), greater, -1, line), "=" not in sign
    constant = total.pop("", Fraction(0))
    if not (total := {name: value for name, value in total.items() if value}):
        return [()] if (constant < 0 if strict else constant <= 0) else []
    on_inputs = any(name[0] == "X" for name in total)
    if on_inputs and len(total) > 1:
        raise Refusal(
            line, "an input can be compared only with a number, so that inputs form boxes"
        )
    # Whole coefficients are exact in float64, which a proof needs, and 0.1 is not.
    unit, multiple = abs(next(iter(total.values()))), 1
    for value in total.values():
        multiple = min(math.lcm(multiple, (value / unit).denominator), 2**54)
    terms = tuple((int(name[2:]), int(value / unit * multiple)) for name, value in total.items())
    if any(abs(weight) > 2**53 for _, weight in terms):
        raise Refusal(line, "the coefficients of a comparison must fit 15 digits together")
    return [(Comparison(on_inputs, terms, _small(constant / unit * multiple, line), strict),)]


def _all_of(parts: list[list[Conjunction]], line: int) -> list[Conjunction]:
    """Expand "and" over "or", once the result is known to be within the limits."""
    count = 1 if all(parts) else 0
    for part in parts:
        if (count := count * len(part)) > MOST_CASES:
            raise _too_many(line)
    if count and sum(count // len(p) * (1 + sum(map(len, p))) for p in parts) > MOST_ENTRIES:
        raise _too_many(line)
    return [tuple(chain(*choice)) for choice in product(*parts)]


def _apart(comparisons: Sequence[Comparison]) -> tuple[Conjunction, Conjunction]:
    on_inputs = tuple(each for each in comparisons if each.on_inputs)
    return on_inputs, tuple(each for each in comparisons if not each.on_inputs)


def _too_many(line: int) -> Refusal:
    limits = f"{MOST_CASES:,} cases or {MOST_ENTRIES:,} entries"
    return Refusal(line, f'expanding "and" over "or" passes the limit of {limits}')
