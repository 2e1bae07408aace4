"""``margrave predict``."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from margrave.cli import options as flags
from margrave.core.errors import InputError
from margrave.core.text import printable
from margrave.core.writable import check_writable

READING = ("size", "layout", "divide_by", "label", "drop", "keep", "decimal", "separator", "header")
SETTINGS = (
    *(f"data.{key}" for key in (*READING, "sheet", "day_first", "units")),
    *("threat.", "smoothing.", "certify.effort"),
)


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
    smooth: flags.Smooth = None,
    sets: flags.Set = None,
    device: flags.Device = None,
    out: Annotated[Path | None, Option("--out", help="Also write a .csv or .json file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file --out.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print the result as CSV.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Give the class of new inputs, and the radius within which it is proved to stay."""
    if as_csv and as_json:
        raise InputError("Choose either --csv or --json.")
    if out:
        _check_out(out, [model.model, model.weights, *inputs], overwrite)
    if missing := [path for path in inputs if not path.exists()]:
        raise InputError(f"There is no file or folder {missing[0]}.")
    if os.environ.get("LOCAL_RANK", "0") == "0":  # Importing PyTorch alone takes seconds.
        print(printable(f"Opening {model.model}"), file=sys.stderr, flush=True)

    from margrave.cli.output import csv_text, show, show_warnings, table_lines, write_predictions
    from margrave.cli.request import read_request, read_subject, threat_for
    from margrave.core.collectives import on_main
    from margrave.core.progress import note
    from margrave.runs.predictions import predictions, read_inputs

    request = read_request(sets, SETTINGS, norm=norm, radius=radius, effort=effort, smooth=smooth)
    subject, _ = read_subject(model, device)
    changes = request.threat
    new, left_out = read_inputs(subject, inputs, request.data, changes.box)
    abstain = changes.radius is not None
    request = request.model_copy(
        update={"threat": changes.model_copy(update={"radius": changes.radius or 0.0})}
    )
    threat, scale_source = threat_for(subject, request, new.split.input_shape)
    if subject.own_threat is None and changes.box is None and not new.are_pixels:
        threat = replace(threat, box=None)
    chosen = request.certify.effort if "effort" in request.certify.model_fields_set else None
    if chosen not in (None, "quick") and not threat.radius:
        note("Local bounds work at a given --radius. Without one, the global bound is used alone.")
    usual = request.certify.effort if threat.radius else "quick"
    result = predictions(
        subject,
        new,
        threat,
        scale_source,
        chosen or usual,
        abstain=abstain,
        smoothing=request.smoothing,
    )
    if chosen and "sigma" in result:
        note("--effort has no effect on a vote; smoothing.draws and smoothing.max_draws have.")
    show_warnings(result)
    result["warnings"] += left_out
    if out:
        on_main(lambda: write_predictions(out, result))
    lines = [] if as_json else csv_text(result).split("\n") if as_csv else table_lines(result)
    show(result, lines, as_json=as_json)


def _check_out(out: Path, inputs: list[str | Path | None], overwrite: bool) -> None:
    if out.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"--out takes a .csv or .json file, not {out}.")
    check_writable(out, "predictions", inputs=inputs)
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")
