"""``margrave export``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from margrave.cli import options as flags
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
    smooth: Annotated[
        str | None,
        Option("--smooth", metavar="off", help="Export a smoothed run's model without its vote."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a file that runs without margrave, and check that it gives the same logits."""
    from margrave.cli.output import show
    from margrave.cli.request import read_request, read_subject
    from margrave.core.progress import note
    from margrave.core.text import listed
    from margrave.core.writable import check_writable
    from margrave.exporting.files import UNIT_BALL, format_of, write_export
    from margrave.exporting.radius import CAVEAT
    from margrave.threats.threat import box_name, rules_name, units_of

    format_of(out)
    check_writable(out, "export", inputs=[model.model, model.weights, data])
    changes = read_request(None, norm=norm, radius=radius).threat
    subject, _ = read_subject(model, "cpu")
    if smooth != "off" and (smooth or subject.sigma):
        vote = f"margrave predict --smooth {smooth}" if smooth else "margrave predict"
        raise InputError(
            "A smoothed guarantee is for the vote over noisy copies, and an exported file makes "
            f"one pass. Vote with {vote}, or export the bare model, which has "
            "no smoothed guarantee, with --smooth off."
        )
    examples = subject.data(data, {}) if data else None
    about = subject.about(examples)
    if (shape := about.input_shape) is None:
        raise InputError(
            f"{model.model} does not know the shape of its inputs. Name data with --data."
        )
    if examples and subject.folder:
        note(f"{data} fits the run, which has its own shape, classes and threat to export.")
    elif examples and not subject.classes:
        note(f"The outputs are named after the classes of {data}: {listed(examples.classes)}.")
    threat = subject.own_threat
    if norm is not None or radius is not None:
        # Without data, only an image is known to lie in [0, 1].
        unlimited = not (threat or examples) and len(shape) != 3
        threat = subject.threat(changes.norm, changes.radius, examples)
        threat = replace(threat, box=None) if unlimited else threat
    # Deviations of the data at hand are not those of whatever a recipient will judge.
    source = subject.scale_source if subject.own_threat else "given"
    has_scale = threat is not None and threat.usual_scale is not None
    about = replace(about, threat=threat, scale_source=source if has_scale else None)
    write_export(subject.model_for(shape), about, out, radius_output=radius_output)

    outputs = ["logits", "radius"] if radius_output else ["logits"]
    sides = ", ".join(map(str, shape))
    units = units_of(threat or UNIT_BALL, source)
    lines = [f"Wrote {out}: raw inputs (batch, {sides}) to {' and '.join(outputs)}."]
    if threat:
        lines.append(
            f"Its threat: {threat.norm} {threat.radius:g} in {units}; {box_name(threat.box)}."
        )
        if rules := rules_name(threat.record()):
            lines.append(f"Its rules: {rules}.")
    if radius_output:
        lines.append(f"The output radius is an {(threat or UNIT_BALL).norm} distance in {units}.")
        note(CAVEAT)
    result = {"file": str(out), "input_shape": shape, "outputs": outputs}
    show(result | {"threat": threat and threat.record(), "units": units}, lines, as_json=as_json)
