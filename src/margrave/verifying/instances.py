"""A list of instances in the competition's form: ``onnx,vnnlib,timeout``, with no header."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from margrave.core.errors import InputError


class Instance(NamedTuple):
    model: Path
    vnnlib: Path
    timeout: float


def read_instances(path: Path) -> list[Instance]:
    """Paths are taken from the list's folder. All must exist before any instance runs."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = csv.reader(file)
        try:
            instances = [_instance(row, path.parent) for row in rows if "".join(row).strip()]
        except (csv.Error, ValueError) as error:
            raise InputError(f"{path}, line {rows.line_num}: {error}.") from None
    if not instances:
        raise InputError(f"{path} lists no instances.")
    return instances


def _instance(row: list[str], folder: Path) -> Instance:
    try:
        model, vnnlib, seconds = (each.strip() for each in row)
        timeout = float(seconds)
    except ValueError:
        timeout = math.nan
    if not 0 < timeout < math.inf:
        raise ValueError("expected onnx,vnnlib,timeout with a positive timeout, and no header")
    for name in (model, vnnlib):
        if not (folder / name).is_file():
            raise ValueError(f"there is no file {folder / name}")
    return Instance(folder / model, folder / vnnlib, timeout)
