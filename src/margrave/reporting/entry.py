"""One model at one threat, as the report reads it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from margrave.auditing.intervals import confidence_interval

Record = dict[str, Any]

MOST_CLASSES = 20


class Accuracy(NamedTuple):
    value: float
    examples: int

    @property
    def interval(self) -> tuple[float, float]:
        return confidence_interval(self.value, self.examples)


@dataclass(frozen=True)
class Entry:
    """Whatever is known of a model: any of the parts may be missing or empty."""

    name: str
    recipe: str | None = None
    history: list[Record] = field(default_factory=list)
    certificate: Record | None = None
    audit: Record | None = None
    analyses: dict[str, Record] = field(default_factory=dict)

    @property
    def judged(self) -> Record | None:
        """The record that tells most about single examples."""
        return self.audit or self.certificate

    @property
    def threat(self) -> str | None:
        if not self.judged:
            return None
        threat = self.judged["threat"]
        scaled = "" if threat["scale"] is None else " in scaled units"
        return f"{'l2' if threat['norm'] == 'l2' else 'l∞'} radius {threat['radius']:.4g}{scaled}"

    @property
    def warnings(self) -> list[str]:
        records = (record for record in (self.audit, self.certificate) if record)
        return list(dict.fromkeys(text for record in records for text in record["warnings"]))

    def accuracy(self, kind: str) -> Accuracy | None:
        """Return an accuracy from the record that measured it on most examples."""
        key = f"{kind}_accuracy"
        found = [
            Accuracy(record[key], record["examples"])
            for record in (self.audit, self.certificate)
            if record and record.get(key) is not None
        ]
        return max(found, key=lambda accuracy: accuracy.examples, default=None)

    def class_name(self, label: int) -> str:
        names = (self.audit or {}).get("classes") or ()
        return str(names[label] if label < len(names) else label)

    def outcomes(self) -> list[str]:
        """Call each example certified, open, broken, or wrong from the start."""
        if self.audit:
            pairs = zip(self.audit["correct"], self.audit["verdicts"], strict=True)
            return [verdict if correct else "wrong" for correct, verdict in pairs]
        record = self.certificate or {"labels": [], "predictions": [], "certified": []}
        rows = zip(record["labels"], record["predictions"], record["certified"], strict=True)
        return [
            "certified" if proved else "open" if label == prediction else "wrong"
            for label, prediction, proved in rows
        ]

    def totals(self) -> Counter[str]:
        return Counter(self.outcomes())

    def by_class(self) -> list[tuple[str, Counter[str]]]:
        """Count the outcomes of each class; of many classes, those that hold least come first."""
        counts: dict[int, Counter[str]] = {}
        for label, outcome in zip((self.judged or {})["labels"], self.outcomes(), strict=True):
            counts.setdefault(label, Counter())[outcome] += 1

        def held(label: int) -> tuple[float, float]:
            certified, still_open = counts[label]["certified"], counts[label]["open"]
            total = counts[label].total()
            return (certified + still_open) / total, certified / total

        order = sorted(counts) if len(counts) <= MOST_CLASSES else sorted(counts, key=held)
        return [(self.class_name(label), counts[label]) for label in order]

    def methods(self) -> list[tuple[str, int]]:
        """Count the examples that each kind of proof certified."""
        names = (self.certificate or {}).get("method", ())
        return Counter(name for name in names if name != "none").most_common()
