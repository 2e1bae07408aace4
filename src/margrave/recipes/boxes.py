"""The key ``threat.box``: the range of inputs, as the user states it."""

import math
from dataclasses import replace
from typing import Any

import torch

from margrave.core.errors import InputError
from margrave.data.split import Data
from margrave.recipes.schema import Box
from margrave.threats.threat import Threat

# A box this many times as wide as the range of 8-bit images was meant in other units.
OTHER_UNITS = 8


def with_box(threat: Threat, box: Box | None, data: Data | tuple[int, ...]) -> Threat:
    """Return ``threat`` with the box that the user set, if they set one; "none" removes it.

    A box that does not fit ``data`` is refused. With no data at hand, give an input's shape.
    """
    if box is None or box == "none":
        return threat if box is None else replace(threat, box=None)
    shape = data.input_shape if isinstance(data, Data) else data
    try:
        boxed = replace(threat, box=(_spread(box[0], shape), _spread(box[1], shape)))
    except InputError as error:
        raise InputError(f"Bad value {list(box)} for threat.box: {error}") from None
    if isinstance(data, Data):
        _check_fit(boxed, f"threat.box = {list(box)}", data)
    return boxed


def _spread(end: float | list[float], shape: tuple[int, ...]) -> Any:
    """Lay a list along an input's first axis: its channels or, in a table, its columns."""
    if not isinstance(end, list):
        return end
    if len(end) != shape[0]:
        raise InputError(f"an end lists {len(end)} numbers for {shape[0]} channels or columns.")
    return torch.tensor(end, dtype=torch.float64).reshape(-1, *[1] * (len(shape) - 1))


def _check_fit(threat: Threat, setting: str, data: Data) -> None:
    low, high = threat.limits(torch.zeros((), dtype=torch.float64))
    if data.box:
        least, most = data.box
        if OTHER_UNITS * (most - least) < (high - low).min() < math.inf:
            raise InputError(
                f"{setting} does not fit {data.source}, whose inputs are read as {least:g} to "
                f"{most:g}. The box and the radius count in those units, as in --radius 8/255."
            )
        if low.max() <= least and most <= high.min():
            return
    for split in (data.test, data.validation, data.train):
        if outside := split.first_outside(threat.limits):
            raise InputError(
                f"{setting} does not fit {data.source}, which holds the value {outside[1]:.7g}. "
                'Give the true range of the inputs, or "none" for no limits.'
            )
