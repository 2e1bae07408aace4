"""A sweep's table and plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from margrave.core.files import write_text
from margrave.reporting.drawing import ATTACKED, CERTIFIED, CLEAN, plot, render

Row = Mapping[str, Any]

# The figures of a row, with their headings.
FIGURES = {
    "clean_accuracy": "Clean %",
    "certified_accuracy": "Certified %",
    "attacked_accuracy": "Attacked %",
    "parameters": "Parameters",
    "training_seconds": "Training s",
}
COLOURS = {"clean_accuracy": CLEAN, "attacked_accuracy": ATTACKED, "certified_accuracy": CERTIFIED}


def table_of(rows: Sequence[Row]) -> list[list[str]]:
    """Return the heading and a line for each point: mean ± standard deviation over its seeds."""
    lines = [["#", *rows[0]["choices"], *FIGURES.values(), "Runs"]]
    for number, row in enumerate(rows, 1):
        runs = str(len(row["runs"])) + (f" ({row['diverged']} diverged)" if row["diverged"] else "")
        cells = [_cell(name, row[name]) for name in FIGURES]
        lines.append([str(number), *row["choices"].values(), *cells, runs])
    return lines


def _cell(name: str, figure: Row | None) -> str:
    if figure is None:
        return "–"
    if name not in COLOURS:
        return f"{figure['mean']:,.{0 if name == 'parameters' else 1}f}"
    spread = "" if figure["spread"] is None else f" ± {100 * figure['spread']:.1f}"
    return f"{100 * figure['mean']:.1f}{spread}"


def _plots(rows: Sequence[Row]) -> Markup:
    against = {None: "Point", "parameters": "Parameters", "training_seconds": "Training time (s)"}
    with plot("Accuracy by point, parameters and training time", panels=3, size=(3.6, 3)) as drawn:
        for axes, (cost, label) in zip(drawn.axes, against.items(), strict=True):
            for name, colour in COLOURS.items():
                for number, row in enumerate(rows, 1):
                    if figure := row[name]:
                        x, y = row[cost]["mean"] if cost else number, 100 * figure["mean"]
                        axes.errorbar(x, y, 100 * (figure["spread"] or 0), fmt=".", color=colour)
                        if cost:
                            axes.annotate(f" {number}", (x, y), fontsize=7, color=colour)
            axes.set(xlabel=label, ylabel="Accuracy (%)")
        drawn.axes[0].locator_params("x", integer=True)
        for name, colour in COLOURS.items():
            drawn.axes[0].plot([], [], ".", color=colour, label=name.removesuffix("_accuracy"))
        drawn.figure.legend(loc="outside upper left", ncols=3)
    return drawn.html


def write_sweep_page(name: str, rows: Sequence[Row], path: Path) -> None:
    write_text(path, render("sweep.html", name=name, table=table_of(rows), plots=_plots(rows)))
