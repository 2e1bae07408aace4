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
    """Yield how far each number or date may move, all at once, within each row's l∞ radius.

    That is never further than the threat lets it move, and only in the directions that it allows.
    """
    measured = [column for column in columns if column.kind != "category"]
    places = [column.indices[0] for column in measured]
    sizes = torch.tensor([radius or 0.0 for radius in radii], dtype=torch.float64)
    start = 0
    for batch, _ in split.batches():
        inputs, part = batch.double(), slice(start, start + len(batch))
        units, zero = threat.units(inputs), inputs.new_zeros(())
        # The product is rounded down, and a frozen column stays at 0 even if the radius is ∞.
        reach = (sizes[part, None] * units).nextafter(zero).where(units > 0, 0).expand_as(inputs)
        if threat.is_restricted:
            fall, rise = threat.room(inputs)
            reach = reach.minimum(rise.maximum(-fall))
            reach = reach.floor().where(threat.whole(inputs), reach)
        rows = zip(inputs.tolist(), reach[:, places].tolist(), radii[part], strict=True)
        for row, reaches, radius in rows:
            by_name = {
                column.name: None if column.gap is not None and row[column.gap] else each
                for column, each in zip(measured, reaches, strict=True)
            }
            yield None if radius is None else by_name
        start = part.stop
