"""``margrave export``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from margrave.cli import options as flags
from margrave.cli.output import show
from margrave.core.errors import InputError


def export(
    model: flags.Model,
    out: Annotated[
        Path, Option("--out", help="The file to write: .onnx, or .pt2 for torch.export.")
    ],
    radius_output: Annotated[
        bool, Option("--radius-output", help="Also output each input's radius, in float32.")
    ] = False,
    norm: flags.Norm = None,
    radius: flags.Radius = None,
    data: flags.Data = None,
    weights: flags.Weights = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    as_json: flags.Json = False,
) -> None:
    """Write a file that runs without margrave, and check that it gives the same logits."""
    from margrave.cli.judging import read_request, read_subject
    from margrave.core.progress import note
    from margrave.core.writable import check_writable
    from margrave.exporting import files
    from margrave.exporting.radius import CAVEAT

    check_writable(out, "export", inputs=[model, weights, data])
    changes = read_request(None, norm=norm, radius=radius).threat
    subject = read_subject(model, weights, mean, std, "cpu")
    examples = subject.data(data, {}) if data else None
    shape = examples.input_shape if examples else subject.input_shape
    if shape is None:
        raise InputError(f"{model} does not know the shape of its inputs. Name data with --data.")
    has_threat = subject.own_threat or norm or radius
    files.export(
        subject.model_for(shape),
        shape,
        out,
        threat=subject.threat(changes.norm, changes.radius, examples) if has_threat else None,
        classes=subject.classes or (examples.classes if examples else None),
        features=subject.features or (examples.test.features if examples else None),
        radius_output=radius_output,
    )
    if radius_output:
        note(CAVEAT)
    outputs = ["logits", "radius"] if radius_output else ["logits"]
    line = (
        f"Wrote {out}: raw inputs (batch, {', '.join(map(str, shape))}) to {' and '.join(outputs)}."
    )
    show({"file": str(out), "input_shape": shape, "outputs": outputs}, [line], as_json=as_json)
