"""The certificates and audits of a run folder, and their index, results.json.

Each threat, data set, effort and example count has files of its own, so a quick look at a
model never replaces a thorough one.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from margrave.core.errors import InputError
from margrave.core.files import read_json, write_json
from margrave.core.threat import Effort, Threat
from margrave.runs.folder import VERSION, RunFolder

ACCURACIES = ("clean", "certified", "global_certified", "attacked")


@dataclass(frozen=True)
class Results:
    folder: RunFolder

    def path(self, entry: Mapping[str, Any]) -> Path:
        variant = f"level{entry['level']}" if "level" in entry else f"seed{entry['seed']}"
        name = f"{entry['kind']}-{entry['effort']}-{entry['examples']}-{variant}.json"
        return self.folder.path / "judgements" / Path(entry["case"]).name / Path(name).name

    def index(self) -> list[dict[str, Any]]:
        path = self.folder.path / "results.json"
        entries = read_json(path, version=VERSION).get("judgements") if path.exists() else []
        if not isinstance(entries, list):
            raise InputError(f"{path} is damaged: it has no list of judgements.")
        return entries

    def best(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return, by case and kind, the entry with the most examples, then the most effort."""

        def thoroughness(entry: dict[str, Any]) -> tuple[int, int]:
            return entry["examples"], get_args(Effort).index(entry["effort"])

        cases: dict[str, dict[str, dict[str, Any]]] = {each["case"]: {} for each in self.index()}
        for entry in sorted(self.index(), key=thoroughness):
            cases[entry["case"]][entry["kind"]] = entry
        return cases

    def record(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        return read_json(self.path(entry), version=VERSION)

    def store(self, entry: dict[str, Any], record: Mapping[str, Any]) -> None:
        """Keep ``record``. results.json begins with the best figures of the run's own case."""
        write_json(self.path(entry), record)
        others = [old for old in self.index() if self.path(old) != self.path(entry)]
        path = self.folder.path / "results.json"
        write_json(path, {"version": VERSION, "judgements": [*others, entry]})
        facts = self.folder.facts()
        own = self.best().get(case_name(Threat.from_record(facts["threat"]), facts["data"]), {})
        headline = summary(own.get("certificate"), own.get("audit"))
        write_json(path, {"version": VERSION, **headline, "judgements": self.index()}, indent=2)


def case_name(threat: Threat, data: Mapping[str, Any]) -> str:
    """Name a threat on a data set: readable, with a hash of all that the words leave out."""
    whole = json.dumps([threat.record(), data], sort_keys=True)
    return f"{threat.norm}-{threat.radius:.4g}-{hashlib.sha256(whole.encode()).hexdigest()[:8]}"


def summary(
    certificate: Mapping[str, Any] | None, audit: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Merge two index entries. The attacked accuracy keeps its own example count and effort."""
    merged: dict[str, Any] = {f"{name}_accuracy": None for name in ACCURACIES}
    merged |= {**(audit or {}), **(certificate or {})}
    if audit:
        merged |= {"audited_examples": audit["examples"], "audit_effort": audit["effort"]}
    given = [entry for entry in (audit, certificate) if entry]
    merged["warnings"] = list(dict.fromkeys(line for each in given for line in each["warnings"]))
    merged["intervals"] = {name: ends for each in given for name, ends in each["intervals"].items()}
    return {key: value for key, value in merged.items() if key not in ("kind", "case")}
