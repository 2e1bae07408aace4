"""A sweep's table and plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from margrave.core.figures import ROUNDINGS, percent
from margrave.core.files import write_text
from margrave.reporting.drawing import ATTACKED, CERTIFIED, CLEAN, PALETTE, SMOOTHED, plot, render

Row = Mapping[str, Any]

# The figures of a row, with their headings.
FIGURES = {
    "clean_accuracy": "Clean %",
    "certified_accuracy": "Certified %",
    "attacked_accuracy": "Attacked %",
    "parameters": "Parameters",
    "training_seconds": "Training s",
}
# These have columns only in a sweep that smooths.
SMOOTHED_FIGURES = {
    "smoothed_clean_accuracy": "Smoothed clean %",
    "smoothed_certified_accuracy": "Smoothed certified %",
    "smoothed_attacked_accuracy": "Smoothed attacked %",
}
# How many test examples the clean and certified figures, and the attacked one, are shares of.
COUNTS = {"examples": "Examples", "audited_examples": "Attacked examples"}
COLOURS = {"clean_accuracy": CLEAN, "attacked_accuracy": ATTACKED, "certified_accuracy": CERTIFIED}
COLOURS |= zip(SMOOTHED_FIGURES, (PALETTE[0], SMOOTHED, PALETTE[6]), strict=True)


def table_of(rows: Sequence[Row]) -> list[list[str]]:
    """Return the heading and a line for each point: mean ± standard deviation over its seeds."""
    shown = _shown(rows)
    lines = [["#", *rows[0]["choices"], *shown.values(), "Runs", *COUNTS.values(), "Warnings"]]
    for number, row in enumerate(rows, 1):
        runs = str(len(row["runs"])) + (f" ({row['diverged']} diverged)" if row["diverged"] else "")
        figures = [_cell(name, row.get(name)) for name in shown]
        counts = ["–" if row[name] is None else f"{row[name]:,}" for name in COUNTS]
        warnings = str(len(row["warnings"]))
        lines.append([str(number), *row["choices"].values(), *figures, runs, *counts, warnings])
    return lines


def _shown(rows: Sequence[Row]) -> dict[str, str]:
    smooths = any(row.get(name) for row in rows for name in SMOOTHED_FIGURES)
    return SMOOTHED_FIGURES | FIGURES if smooths else FIGURES


def caveats_of(rows: Sequence[Row]) -> list[str]:
    """Return each warning once, after the numbers of the points that it concerns."""
    points: dict[str, list[str]] = {}
    for number, row in enumerate(rows, 1):
        for warning in row["warnings"]:
            points.setdefault(warning, []).append(f"#{number}")
    return [f"{', '.join(numbers)}: {warning}" for warning, numbers in points.items()]


def _cell(name: str, figure: Row | None) -> str:
    if figure is None:
        return "–"
    if name not in COLOURS:
        return f"{figure['mean']:,.{0 if name == 'parameters' else 1}f}"
    mean = percent(figure["mean"], ROUNDINGS[name.removesuffix("_accuracy")], 1)
    spread = "" if figure["spread"] is None else f" ± {100 * figure['spread']:.1f}"
    return mean.removesuffix("%") + spread


def _plots(rows: Sequence[Row]) -> Markup:
    against = {None: "Point", "parameters": "Parameters", "training_seconds": "Training time (s)"}
    colours = {name: colour for name, colour in COLOURS.items() if name in _shown(rows)}
    with plot("Accuracy by point, parameters and training time", panels=3, size=(3.6, 3)) as drawn:
        for axes, (cost, label) in zip(drawn.axes, against.items(), strict=True):
            for name, colour in colours.items():
                for number, row in enumerate(rows, 1):
                    if figure := row.get(name):
                        x, y = row[cost]["mean"] if cost else number, 100 * figure["mean"]
                        axes.errorbar(x, y, 100 * (figure["spread"] or 0), fmt=".", color=colour)
                        if cost:
                            axes.annotate(f" {number}", (x, y), fontsize=7, color=colour)
            axes.set(xlabel=label, ylabel="Accuracy (%)")
        drawn.axes[0].locator_params("x", integer=True)
        for name, colour in colours.items():
            drawn.axes[0].plot(
                [], [], ".", color=colour, label=name.removesuffix("_accuracy").replace("_", " ")
            )
        drawn.figure.legend(loc="outside upper left", ncols=3)
    return drawn.html


def write_sweep_page(name: str, rows: Sequence[Row], path: Path) -> None:
    parts = {"table": table_of(rows), "caveats": caveats_of(rows), "plots": _plots(rows)}
    write_text(path, render("sweep.html", name=name, **parts))
