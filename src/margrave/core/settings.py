"""The one way to check settings: against their annotations, with pydantic, in our own words.

A setting's annotation states what it allows, for recipes and Python callers alike. The settings
of a function or class are its keyword-only arguments; those of a ``Strict`` table are its fields.
Only rules that relate several settings are written by hand.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, wraps
from types import GenericAlias
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from margrave.core.errors import InputError, suggestion, unknown
from margrave.core.numbers import ADVICE, parse_number

Definition = TypeVar("Definition", bound=Callable[..., Any])
Result = TypeVar("Result")
Table = TypeVar("Table", bound=BaseModel)

Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]

_WHOLE = "give a whole number"
# What to do about each type of pydantic's errors. The braces are filled from its context.
_REMEDIES = {
    "greater_than": "it must be above {gt:g}",
    "greater_than_equal": "it must be {ge:g} or more",
    "less_than": "it must be below {lt:g}",
    "less_than_equal": "it must be at most {le:g}",
    "multiple_of": "it must be a multiple of {multiple_of}",
    "literal_error": "choose {expected}",
    "is_instance_of": "give a {class}",
    "string_unicode": "it is not valid UTF-8. If it names a file, rename that",
    **dict.fromkeys(("float_parsing", "float_type", "finite_number"), ADVICE),
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), _WHOLE),
}


class Strict(BaseModel):
    """A table of settings that refuses unknown keys. Build it with ``validated``."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def checked(definition: Definition) -> Definition:
    """Make a function or class check the settings that it is given, once for each call.

    >>> @checked
    ... def blend(*, share: Share = 0.5):
    ...     return share
    >>> blend(share=2)
    Traceback (most recent call last):
    margrave.core.errors.InputError: Bad value 2 for share of blend: it must be at most 1.
    """
    target: Any = definition
    function = target.__init__ if isinstance(definition, type) else definition

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        for key in [key for key in options if key in keys_of(function)]:
            name, value = f"{key} of {target.__name__}", options[key]
            if hasattr(value, "requires_grad"):  # A tensor is kept: its owner may change it later.
                for entry in value.flatten().tolist():
                    _check(name, entry, _validator_of(function, key))
                continue
            options[key] = _check_argument(name, value, _validator_of(function, key))
        return function(*arguments, **options)

    if function is definition:
        return cast(Definition, call)
    target.__init__ = call
    return definition


def checked_value(name: str, value: Any, annotation: Any) -> Any:
    """Check one value that is no keyword-only argument. This is too slow for a training step."""
    return _check_argument(name, value, _validator(annotation))


def checked_options(
    definition: Callable[..., Any], options: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    """Check a whole table of settings for ``definition``, without calling it."""
    keys, values = keys_of(definition), {}
    for key, value in options.items():
        if key not in keys:
            raise unknown(f"key for {owner}:", key, keys)
        values[key] = _check(f"{key} of {owner}", value, _validator_of(definition, key))
    for key, parameter in keys.items():
        if parameter.default is parameter.empty and key not in options:
            raise InputError(f"The {owner} needs the key {key!r}.")
    return values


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
    raise _refusal(key, problem["input"], problem)


@contextmanager
def naming_damage(source: object) -> Iterator[None]:
    """Turn any failure to read a stored record into an InputError that names ``source``."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "an entry"
        cause = f"it lacks {key!r}" if problem["type"] == "missing" else f"{key}: {problem['msg']}"
        raise InputError(f"{source} is damaged: {cause}.") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{source} is damaged: {cause}.") from error


@cache
def keys_of(definition: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the keyword-only arguments of ``definition``, which are its recipe keys."""
    parameters = inspect.signature(definition, eval_str=True).parameters
    return {key: each for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def with_fractions(validate: Callable[[Any], Result], values: Any) -> Result:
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


@cache
def _validator_of(definition: Callable[..., Any], key: str) -> Callable[[Any], Any]:
    annotation = keys_of(definition)[key].annotation
    return _validator(Any if annotation is inspect.Parameter.empty else annotation)


def _validator(annotation: Any) -> Callable[[Any], Any]:
    # The tuple lets one config serve dataclasses too, which refuse one of their own.
    kind: Any = GenericAlias(tuple, annotation)
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return TypeAdapter(kind, config=config).validate_python


def _check_argument(name: str, value: Any, validate: Callable[[Any], Any]) -> Any:
    if type(result := _check(name, value, validate)) is int and isinstance(value, bool):
        raise InputError(f"Bad value {value} for {name}: {_WHOLE}.")
    return result


def _check(name: str, value: Any, validate: Callable[[Any], Any]) -> Any:
    plain = value.item() if getattr(value, "shape", None) == () else value  # A NumPy number.
    try:
        return with_fractions(validate, (plain,))[0]
    except ValidationError as error:
        # A union reports once for each member. A broken limit says more than a wrong type.
        problem = min(error.errors(), key=lambda each: "_than" not in each["type"])
    raise _refusal(name, value, problem)


def _refusal(name: str, value: Any, problem: Mapping[str, Any]) -> InputError:
    context, hint = problem.get("ctx", {}), ""
    if remedy := _REMEDIES.get(problem["type"]):
        remedy = remedy.format_map(context)
    else:
        remedy = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if problem["type"] == "literal_error":
        hint = suggestion(str(problem["input"]), context["expected"].split("'")[1::2])
    is_entry = isinstance(value, list | tuple) and not isinstance(problem["input"], list | tuple)
    shown = f"{problem['input']!r} in {value!r}" if is_entry else repr(value)
    return InputError(f"Bad value {shown} for {name}: {remedy}.{hint}")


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
