"""Join a model's answers to the inputs that they came from, unreadable rows included."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from margrave.core.columns import Column
from margrave.data.split import Split
from margrave.data.unlabelled import Unlabelled
from margrave.threats.threat import Threat


def joined(new: Unlabelled, answers: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a row for every input, in order. ``answers`` are for those that could be read."""
    remaining, rows = iter(answers), []
    for at, name in enumerate(new.names):
        if at in new.faults:
            refusal = {"abstained": True, "reason": new.faults[at], "flags": []}
            answer = dict.fromkeys(answers[0]) | refusal
        else:
            answer = {**next(remaining), "flags": new.flags.get(at, [])}
        rows.append({"input": name, "id": new.ids.get(at), **answer})
    return rows


def row_warnings(new: Unlabelled) -> list[str]:
    flagged = {at: flags[0] for at, flags in new.flags.items() if at not in new.faults}
    kinds = {"cannot be read, and abstain": new.faults, "are unlike the training rows": flagged}
    return [
        f"{len(causes):,} of the {len(new.names):,} rows {kind}. "
        f"The first is {new.names[min(causes)]}, {causes[min(causes)].rstrip('.')}."
        for kind, causes in kinds.items()
        if causes
    ]


def column_radii(
    columns: Sequence[Column], split: Split, threat: Threat, radii: Sequence[float | None]
) -> Iterator[dict[str, float | None] | None]:
    """Yield how far each number or date may move, all at once, within each row's l∞ radius."""
    measured = [column for column in columns if column.kind != "category"]
    places = [column.indices[0] for column in measured]
    reaches = iter(radii)
    for inputs, _ in split.batches():
        units = threat.units(inputs.double()).expand(inputs.shape[1:])[places]
        for row, radius in zip(inputs.tolist(), reaches, strict=False):
            if radius is None:
                yield None
                continue
            # The product is rounded down, and a frozen column stays at 0 even if the radius is ∞.
            reach = (radius * units).nextafter(torch.zeros_like(units)).where(units > 0, 0)
            yield {
                column.name: None if column.gap is not None and row[column.gap] else each
                for column, each in zip(measured, reach.tolist(), strict=True)
            }
