"""What travels with an exported model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, get_args

from torch import nn

from margrave.core.files import check_version, to_json
from margrave.core.settings import naming_damage
from margrave.data.framing import Framing
from margrave.threats.threat import ScaleSource, Threat

KEY = "margrave"
ATTRIBUTE = "_margrave_about"
# Version 2 added the keys of LATER_KEYS, which count as null in a file of version 1.
VERSION = 2
LATER_KEYS = ("scale_source", "training", "reading", "framing")


@dataclass(frozen=True, kw_only=True)
class About:
    """What is known of a model besides its function. No proof relies on any of it.

    ``training`` records which examples trained the model. ``reading`` holds the options that its
    data were read with. Both are JSON objects that an export only carries. ``framing`` is how the
    model wants image files resized and cropped.
    """

    input_shape: tuple[int, ...] | None = None
    classes: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None
    threat: Threat | None = None
    scale_source: ScaleSource | None = None
    training: Mapping[str, Any] | None = None
    reading: Mapping[str, Any] | None = None
    framing: Framing | None = None

    def record(self) -> dict[str, Any]:
        threat = self.threat and self.threat.record()
        framing = self.framing and asdict(self.framing)
        record = {"version": VERSION, **vars(self), "threat": threat, "framing": framing}
        # Whoever runs the file without us needs the encoding, so it gets a key of its own.
        guessed = dict((self.reading or {}).get("guessed", {}))
        if self.reading and (columns := guessed.pop("columns", None)):
            record |= {"reading": {**self.reading, "guessed": guessed}, "columns": columns}
        return record

    def attach(self, model: nn.Module) -> None:
        """Let a module carry this as plain text, so that it still pickles without us."""
        vars(model)[ATTRIBUTE] = to_json(self.record())

    @classmethod
    def of(cls, model: nn.Module) -> "About":
        """Return what ``train`` or ``load`` attached to a model, if anything."""
        text = vars(model).get(ATTRIBUTE)
        return cls.from_json(text, "the model") if text else cls()

    @classmethod
    def from_json(cls, text: str, source: object) -> "About":
        place = f"The record in {source}"
        with naming_damage(place):
            version = (record := json.loads(text))["version"]
        check_version(version, VERSION, source)
        with naming_damage(place):
            classes, features, threat = (record[key] for key in ("classes", "features", "threat"))
            scale_source, training, reading, framing = map(record.get, LATER_KEYS)
            if columns := record.get("columns"):
                reading = reading | {"guessed": reading["guessed"] | {"columns": columns}}
            return cls(
                input_shape=tuple(map(int, record["input_shape"])),
                classes=tuple(map(str, classes)) if classes else None,
                features=tuple(map(str, features)) if features else None,
                threat=Threat.from_record(threat) if threat else None,
                scale_source=scale_source if scale_source in get_args(ScaleSource) else None,
                training=None if training is None else dict(training),
                reading=None if reading is None else dict(reading),
                framing=Framing(**framing) if framing else None,
            )
