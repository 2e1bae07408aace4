"""``margrave sweep``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from margrave.cli import options as flags
from margrave.core.text import printable


def sweep(
    recipe: Annotated[str, Argument(help="A recipe or a sweep, bundled or in a TOML file.")],
    job: flags.Judging,
    grid: Annotated[
        list[str] | None,
        Option("--grid", metavar="KEY=A,B", help="Try each value, as in model.layer=bro,soc."),
    ] = None,
    seeds: Annotated[
        int | None, Option("--seeds", min=1, help="Runs for each point. Default: 3.")
    ] = None,
    resume: flags.Resume = False,
) -> None:
    """Run a grid of overrides over several seeds, and compare them in a table and plots."""
    from margrave.cli.output import resumable, show, show_warnings
    from margrave.cli.planning import overrides_of
    from margrave.core.devices import choose_device
    from margrave.recipes.grids import read_sweep
    from margrave.reporting.sweep import caveats_of, table_of
    from margrave.runs.folder import default_folder
    from margrave.runs.sweeps import run_sweep

    choose_device(job.device)
    overrides = overrides_of(**vars(job))
    # The other flags stand for two keys each, of which the grid may vary one.
    firm = overrides_of(job.sets, data=job.data, norm=job.norm, radius=job.radius)
    points = read_sweep(recipe, grid or [], seeds, overrides, firm)
    out = job.out or default_folder(f"{Path(recipe).stem}-sweep", reuse=resume)
    with resumable():
        rows = run_sweep(points, out, job.device, resume=resume)
    header, *cells = [
        [printable(each).replace("|", "\\|") for each in line] for line in table_of(rows)
    ]
    lines = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *cells)]
    result = {
        "rows": rows,
        "warnings": caveats_of(rows),
        "folder": str(out),
        "report": str(out / "report.html"),
    }
    show_warnings(result)
    show(result, [*lines, "", f"Report  {result['report']}"], as_json=job.as_json)
