"""Tables of settings that refuse unknown keys and bad values by name."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from margrave.core.errors import InputError, unknown

Table = TypeVar("Table", bound=BaseModel)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def validated(table: type[Table], values: Mapping[str, Any], prefix: str = "") -> Table:
    """Build ``table`` from ``values``. Errors name the key, after ``prefix``."""
    try:
        return table.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    owner, path = _owner(table, [str(part) for part in problem["loc"]])
    key = prefix + ".".join(path)
    if problem["type"] == "extra_forbidden":
        stem = key.removesuffix(path[-1])
        raise unknown("key", key, [stem + name for name in owner.model_fields])
    if problem["type"] == "missing":
        raise InputError(f"The key {key} is missing or incomplete.")
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    raise InputError(f"Bad value {problem['input']!r} for {key}: {reason}.")


def _owner(table: type[BaseModel], location: list[str]) -> tuple[type[BaseModel], list[str]]:
    """Follow ``location`` through nested tables; return the last table and the keys on the way."""
    field = table.model_fields.get(location[0]) if len(location) > 1 else None
    kinds = (field.annotation, *getattr(field.annotation, "__args__", ())) if field else ()
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            owner, path = _owner(kind, location[1:])
            return owner, [location[0], *path]
    return table, location[:1]
