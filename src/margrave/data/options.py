"""How to read data: the user's options, and the guesses that stand in for those left open."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from margrave.core.columns import Kind
from margrave.core.errors import warn
from margrave.core.progress import note
from margrave.data.framing import Framing
from margrave.data.numbers import Mark

Separator = Annotated[str, Field(pattern=r'^[^"\r\n]$')]
Header = bool | PositiveInt
Columns = list[str | int] | str | int
ArrayLayout = Literal["image", "image-channels-last", "signal", "signal-channels-last"]
Layout = ArrayLayout | Literal["classes", "splits"]

# A guess under this key asks for long arrays to be taken for signals, and stays if they were.
SIGNALS = "signals"
SIGNAL_RATIO = 4

# The options that readers take. The others of load_data concern splits and units.
KEYS = (
    *("size", "layout", "divide_by", "exact_labels"),
    *("label", "drop", "keep", "decimal", "separator", "header", "sheet"),
    *("kinds", "day_first", "group", "time"),
)


@dataclass
class Log:
    """What readers guessed, what they left out, and which options they looked at."""

    guesses: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    announced: object = None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of ``load_data`` that concern readers. None leaves an option to be guessed.

    ``guessed`` holds the guesses made about a model's training data. They settle what a new file
    leaves open, so that it is read as that data was; unlike options, they yield to evidence.
    Where they hold no encoding for a table, a reader makes one only if it ``learns``.
    """

    size: Sequence[int] | None = None
    framing: Framing | None = None
    layout: Layout | None = None
    divide_by: float | None = None
    exact_labels: bool | None = None
    label: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    decimal: Mark | None = None
    separator: str | None = None
    header: bool | int | None = None
    sheet: str | None = None
    kinds: Mapping[str, Kind] | None = None
    day_first: bool | None = None
    group: str | None = None
    time: str | None = None
    learns: bool = False
    guessed: Mapping[str, Any] = field(default_factory=dict)
    log: Log = field(default_factory=Log, compare=False, repr=False)

    def option(self, key: str) -> Any:
        """Return an option, and remember that it had an effect."""
        self.log.used.add(key)
        return getattr(self, key)

    def ignored(self) -> tuple[str, ...]:
        """Name the options that are set, but that meant nothing for what has been read."""
        given = (key for key in KEYS if getattr(self, key) not in (None, (), []))
        return tuple(key for key in given if key not in self.log.used)

    def earlier(self, key: str) -> Any:
        """Return the guess made about the training data, or else about the first file read."""
        return self.guessed.get(key, self.log.guesses.get(key))

    def guess(self, source: object, key: str, value: Any, why: str, *, name: str = "") -> None:
        """Announce a new guess at the option ``key``, and record it under ``name`` or ``key``."""
        if value != self.earlier(name or key):
            if self.log.announced != source:
                note(f"Guessed for {source} (change any with --set):")
                self.log.announced = source
            note(f"  data.{key}={json.dumps(value, ensure_ascii=False)}: {why}")
        self.log.guesses.setdefault(name or key, value)

    def warn(self, message: str) -> None:
        """Say that examples or labels were left out or merged, which figures should mention."""
        self.log.warnings.append(message)
        warn(message)


def reading_options(options: Mapping[str, Any]) -> Reading:
    """Pick the readers' options from checked keywords of ``load_data``."""
    given = {key: options[key] for key in (*KEYS, "guessed") if options.get(key) is not None}
    if isinstance(given.get("size"), int):
        given["size"] = (given["size"],) * 2
    for key in given.keys() & {"label", "group", "time"}:
        given[key] = str(given[key])
    for key in given.keys() & {"drop", "keep"}:
        given[key] = list(map(str, given[key] if isinstance(given[key], list) else [given[key]]))
    return Reading(**given)
