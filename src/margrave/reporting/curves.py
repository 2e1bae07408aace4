"""Accuracy against radius, and training curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator, PercentFormatter

from margrave.reporting.drawing import ATTACKED, CERTIFIED, CLEAN, PALETTE, plot
from margrave.reporting.entry import Entry, Record

# Per-layer series, whose names hold a slash, belong to the sections of their analyses.
NOT_DRAWN = {"epoch", "seconds", "cpu_seconds", "commonest_answer"}
TITLES = {"lr": "learning rate", "radius": "training radius", "tau": "τ"}


def radius_plot(entry: Entry) -> Markup:
    with plot("Accuracy against radius", size=(5.4, 3.35)) as drawn:
        (axes,), end = drawn.axes, _furthest(entry)
        if entry.certificate:
            grid, proved = _certified(entry.certificate, "radii", end)
            axes.plot(grid, proved, color=CERTIFIED, label="certified (a floor)")
            axes.fill_between(grid, proved, color=CERTIFIED, alpha=0.1, linewidth=0)
            alone = _certified(entry.certificate, "global_radii", end)[1]
            if (alone < proved).any():
                axes.plot(grid, alone, ":", color=CERTIFIED, label="global bound alone")
        if entry.audit:
            _draw_attacked(axes, entry.audit, ATTACKED, "attacked (a ceiling)")
        radius = (entry.judged or {})["threat"]["radius"]
        axes.axvline(radius, color=CLEAN, linewidth=0.8, label="the threat")
        _label_axes(axes, end)
        axes.legend()
    return drawn.html


def comparison_plot(entries: Sequence[Entry]) -> Markup:
    """Draw the entries' curves together, in a panel for each norm."""
    norms = sorted({entry.judged["threat"]["norm"] for entry in entries if entry.judged})
    if not norms:
        return Markup()
    with plot("Accuracy against radius", panels=len(norms), size=(5.4, 3.2)) as drawn:
        for norm, axes in zip(norms, drawn.axes, strict=True):
            shown = [
                (PALETTE[index % len(PALETTE)], entry)
                for index, entry in enumerate(entries)
                if entry.judged and entry.judged["threat"]["norm"] == norm
            ]
            end = max(_furthest(entry) for _, entry in shown)
            for colour, entry in shown:
                if entry.certificate:
                    axes.plot(*_certified(entry.certificate, "radii", end), color=colour)
                if entry.audit:
                    _draw_attacked(axes, entry.audit, colour, None)
            axes.set_title(f"{norm}: certified (solid) and attacked (dashed)")
            _label_axes(axes, end)
    return drawn.html


def training_plot(history: Sequence[Record]) -> Markup:
    """Draw losses, validation accuracies and units in a panel each, and other series alone."""
    panels: dict[str, list[str]] = {"loss": [], "validation accuracy": [], "ReLU units": []}
    for key in dict.fromkeys(key for row in history for key in row):
        if key == "loss" or key.startswith("loss_"):
            panels["loss"].append(key)
        elif key.startswith("validation_") and key.endswith("_accuracy"):
            panels["validation accuracy"].append(key)
        elif key.startswith("units_"):
            panels["ReLU units"].append(key)
        elif (
            key not in NOT_DRAWN and "/" not in key and len({str(r.get(key)) for r in history}) > 1
        ):
            panels[TITLES.get(key, key.replace("_", " "))] = [key]
    if len(panels["loss"]) == 2 and "loss" in panels["loss"]:
        panels["loss"] = ["loss"]
    panels = {title: keys for title, keys in panels.items() if keys}
    if not panels:
        return Markup()
    with plot("Training curves", panels=len(panels), size=(3.6, 2.3)) as drawn:
        for axes, (title, keys) in zip(drawn.axes, panels.items(), strict=True):
            for key in keys:
                points = [(r["epoch"], float(r[key])) for r in history if r.get(key) is not None]
                name = key.removeprefix("loss_").removeprefix("validation_").removeprefix("units_")
                name = "total" if key == "loss" else name.removesuffix("_accuracy")
                marker = "o" if len(points) < 8 else ""
                axes.plot(*zip(*points, strict=True), marker=marker, markersize=3, label=name)
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            if title in ("validation accuracy", "ReLU units"):
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            if len(keys) > 1 or title == "validation accuracy":
                axes.legend()
    return drawn.html


def _proved_radii(certificate: Record, key: str) -> np.ndarray:
    radii = np.array([float(radius) for radius in certificate[key]])
    correct = np.array(certificate["labels"]) == np.array(certificate["predictions"])
    return np.where(correct, radii, -1.0)


def _certified(certificate: Record, key: str, end: float) -> tuple[np.ndarray, np.ndarray]:
    # Local bounds prove the threat's radius exactly, so the curve has a step just after it.
    radius = certificate["threat"]["radius"]
    grid = np.unique([*np.linspace(0, end, 200), radius, radius * (1 + 1e-9)])
    radii = np.sort(_proved_radii(certificate, key))
    return grid, 1 - np.searchsorted(radii, grid) / len(radii)


def _furthest(entry: Entry) -> float:
    """End the axis where little is left, but beyond the threat."""
    radius = (entry.judged or {})["threat"]["radius"]
    ends = [1.5 * radius]
    if entry.certificate:
        radii = _proved_radii(entry.certificate, "radii")
        ends.append(float(np.quantile(np.where(np.isfinite(radii), radii, 0), 0.99)))
    if entry.audit:
        curve = entry.audit["curve"]
        ends.append(next((r for r, accuracy in curve if accuracy < 0.02), curve[-1][0]))
    return 1.03 * max(ends) if max(ends) > 0 else 1.0


def _draw_attacked(axes: Any, audit: Record, colour: str, label: str | None) -> None:
    radii, accuracies = zip(*audit["curve"], strict=True)
    axes.plot(radii, accuracies, "--o", color=colour, ms=4, mfc="white", lw=1.4, label=label)
    accuracy, (low, high) = audit["attacked_accuracy"], audit["intervals"]["attacked_accuracy"]
    errors = [[accuracy - low], [high - accuracy]]
    axes.errorbar(audit["threat"]["radius"], accuracy, errors, fmt="o", color=colour, capsize=3)


def _label_axes(axes: Any, end: float) -> None:
    axes.set(xlabel="radius", ylabel="accuracy", xlim=(0, end), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
