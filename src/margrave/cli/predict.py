"""``margrave predict``."""

import csv
import io
import re
from decimal import ROUND_DOWN, Context
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from margrave.cli import options as flags
from margrave.cli.output import show
from margrave.core.errors import InputError

FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠](?![0-9.]+\Z)")


def predict(
    model: flags.Model,
    inputs: Annotated[
        list[Path], Argument(help="Images, folders of images, tables, or .npy and .npz files.")
    ],
    radius: Annotated[
        str | None, Option("--radius", help="Abstain unless the answer is proved at this radius.")
    ] = None,
    norm: flags.Norm = None,
    effort: flags.Effort = None,
    sets: flags.Set = None,
    weights: flags.Weights = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    device: flags.Device = None,
    out: Annotated[Path | None, Option("--out", help="Also write a .csv or .json file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file --out.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Give the class of new inputs, and the radius within which it is proved to stay."""
    from margrave.cli.judging import read_request, read_subject
    from margrave.core.files import to_json, write_text
    from margrave.runs.predictions import predictions

    if as_csv and as_json:
        raise InputError("Choose either --csv or --json.")
    if out and out.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"--out takes a .csv or .json file, not {out}.")
    if out and out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")
    request = read_request(sets, norm=norm, radius=radius, effort=effort)
    subject = read_subject(model, weights, mean, std, device)
    changes = request.threat
    result = predictions(
        subject, inputs, changes.norm, changes.radius, request.certify.effort, request.data
    )
    if out:
        # Without the byte-order mark, Excel reads UTF-8 in the system's own encoding.
        is_csv = out.suffix.lower() == ".csv"
        write_text(out, ("\ufeff" + _csv(result) if is_csv else to_json(result)) + "\n")
    show(result, [_csv(result)] if as_csv else _table(result), as_json=as_json)


def _csv(result: dict[str, Any]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["input", "class", "radius", "abstained", "norm", "units"])
    for row in result["predictions"]:
        names = (_as_text(row["input"]), _as_text(row["class"] or ""))
        writer.writerow([*names, row["radius"], row["abstained"], result["norm"], result["units"]])
    return text.getvalue().removesuffix("\n")


def _as_text(cell: str) -> str:
    """Mark with an apostrophe what a spreadsheet would run as a formula."""
    return f"'{cell}" if FORMULA.match(cell) else cell


def _table(result: dict[str, Any]) -> list[str]:
    rows = [("Input", "Class", f"Certified {result['norm']} radius, in {result['units']}")]
    for row in result["predictions"]:
        name = "(abstains)" if row["abstained"] else _printable(row["class"])
        rows.append((_printable(row["input"]), name, _rounded_down(row["radius"])))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    return [f"{a:{widths[0]}}  {b:{widths[1]}}  {c}" for a, b, c in rows]


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _rounded_down(radius: float | None) -> str:
    return "none" if radius is None else f"{Context(4, ROUND_DOWN).create_decimal(repr(radius)):f}"
