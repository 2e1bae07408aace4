"""What travels with an exported model."""

import json
from dataclasses import dataclass
from typing import Any

from margrave.core.errors import InputError
from margrave.core.files import check_version
from margrave.core.threat import Threat

KEY = "margrave"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class About:
    """What is known of a model besides its function. No proof relies on any of it."""

    input_shape: tuple[int, ...] | None = None
    classes: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None
    threat: Threat | None = None

    def record(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "input_shape": self.input_shape,
            "classes": self.classes,
            "features": self.features,
            "threat": self.threat and self.threat.record(),
        }

    @classmethod
    def from_json(cls, text: str, source: object) -> "About":
        try:
            record = json.loads(text)
            check_version(record["version"], VERSION, source)
            classes, features, threat = (record[key] for key in ("classes", "features", "threat"))
            return cls(
                input_shape=tuple(map(int, record["input_shape"])),
                classes=tuple(map(str, classes)) if classes else None,
                features=tuple(map(str, features)) if features else None,
                threat=Threat.from_record(threat) if threat else None,
            )
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"The metadata in {source} are damaged: {error!r}.") from error
