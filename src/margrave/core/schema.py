"""Tables of settings that refuse unknown keys and bad values by name."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from margrave.core.errors import InputError, unknown
from margrave.core.numbers import ADVICE, parse_number

Checked = TypeVar("Checked")
Table = TypeVar("Table", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def validated(table: type[Table], values: Mapping[str, Any], prefix: str = "") -> Table:
    """Build ``table`` from ``values``. Errors name the key, after ``prefix``."""
    try:
        return with_fractions(table.model_validate, values)
    except ValidationError as error:
        problem = error.errors()[0]
    owner, path = _owner(table, [str(part) for part in problem["loc"]])
    key = prefix + ".".join(path)
    if problem["type"] == "extra_forbidden":
        stem = key.removesuffix(path[-1])
        raise unknown("key", key, [stem + name for name in owner.model_fields])
    if problem["type"] == "missing":
        raise InputError(f"The key {key} is missing or incomplete.")
    raise InputError(f"Bad value {problem['input']!r} for {key}: {reason_of(problem)}.")


def reason_of(problem: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors."""
    if problem["type"] == "float_parsing":
        return ADVICE
    if problem["type"] == "string_unicode":
        return "it is not valid UTF-8. If it names a file, rename that"
    return str(problem["msg"]).removeprefix("Value error, ").rstrip(".")


def with_fractions(validate: Callable[[Any], Checked], values: Any) -> Checked:
    """Validate ``values``, and read text such as "36/255" as a number wherever one belongs.

    Only the places that pydantic rejects are read again, so the path "2024/10" stays a path.
    """
    try:
        return validate(values)
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] in ("float_parsing", "int_parsing"):
                values = _with_number_at(values, problem["loc"])
    return validate(values)


def _with_number_at(value: Any, location: tuple[int | str, ...]) -> Any:
    if isinstance(value, str):
        with suppress(InputError):
            return parse_number(value)
    if not location:
        return value
    step, rest = location[0], location[1:]
    if isinstance(value, Mapping) and step in value:
        return {**value, step: _with_number_at(value[step], rest)}
    if isinstance(value, list | tuple) and isinstance(step, int) and step < len(value):
        return [*value[:step], _with_number_at(value[step], rest), *value[step + 1 :]]
    return _with_number_at(value, rest)  # This step named a member of a union.


def _owner(table: type[BaseModel], location: list[str]) -> tuple[type[BaseModel], list[str]]:
    """Follow ``location`` through nested tables; return the last table and the keys on the way."""
    field = table.model_fields.get(location[0]) if len(location) > 1 else None
    kinds = (field.annotation, *getattr(field.annotation, "__args__", ())) if field else ()
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            owner, path = _owner(kind, location[1:])
            return owner, [location[0], *path]
    return table, location[:1]
