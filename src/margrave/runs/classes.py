"""A judgement's accuracies class by class, which a rare class cannot hide in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

ByClass = dict[str, dict[str, Any]]


def class_figures(
    labels: Sequence[int], marks: Mapping[str, Sequence[bool]], classes: Sequence[str]
) -> dict[str, Any]:
    """Return ``balanced_accuracy`` and ``by_class``, from the examples that each accuracy counts.

    A class without examples has no accuracies, and no part in the balanced one.
    """
    sizes = Counter(labels)
    counts = {key: Counter(compress(labels, marked)) for key, marked in marks.items()}
    by_class: ByClass = {}
    for label in range(max(len(classes), max(labels) + 1)):
        name, size = classes[label] if label < len(classes) else str(label), sizes[label]
        shares = {key: count[label] / size if size else None for key, count in counts.items()}
        by_class[f"{name} ({label})" if name in by_class else name] = {"examples": size, **shares}
    if "clean_accuracy" not in marks:
        return {"by_class": by_class}
    clean = [counts["clean_accuracy"][label] / size for label, size in sorted(sizes.items())]
    return {"balanced_accuracy": sum(clean) / len(clean), "by_class": by_class}


def marks_of(record: Mapping[str, Any]) -> dict[str, list[bool]]:
    """Read from an audit's or a certificate's record which examples each accuracy counts."""
    if "verdicts" in record:
        holding = [verdict != "broken" for verdict in record["verdicts"]]
        return {"clean_accuracy": record["correct"], "attacked_accuracy": holding}
    correct = [a == b for a, b in zip(record["labels"], record["predictions"], strict=True)]
    if "smoothed_certified" in record:
        marks = {"clean": correct, "certified": record["smoothed_certified"]}
        if "broken" in record:
            marks["attacked"] = [
                a and not b for a, b in zip(correct, record["broken"], strict=True)
            ]
        return {f"smoothed_{kind}_accuracy": marked for kind, marked in marks.items()}
    return {"clean_accuracy": correct, "certified_accuracy": record["certified"]}


def merged_classes(parts: Sequence[ByClass | None]) -> ByClass | None:
    """Join the classes of several judgements. The attacked accuracy keeps its own count."""
    if not parts or None in parts:
        return None
    merged: ByClass = {}
    for part in parts:
        for name, figures in (part or {}).items():
            row = merged.setdefault(name, {"certified_accuracy": None, "attacked_accuracy": None})
            row |= figures
            if any(key.endswith("attacked_accuracy") for key in figures):
                row["audited_examples"] = figures["examples"]
    return merged
