"""The report's section on a smoothed classifier."""

from collections import Counter

import numpy as np
from markupsafe import Markup

from margrave.reporting.drawing import CLEAN, SMOOTHED, plot, render
from margrave.reporting.entry import Entry, Record
from margrave.smoothing.record import confidence


def section(entry: Entry, record: Record) -> Markup:
    by_class: dict[int, Counter[str]] = {}
    columns = (record[key] for key in ("labels", "predictions", "smoothed_certified"))
    for label, answer, holds in zip(*columns, strict=True):
        outcome = "smoothed" if holds else "open" if answer == label else "wrong"
        by_class.setdefault(label, Counter())[outcome] += 1
    names = record["class_names"] or ()
    return render(
        "smoothed.html",
        entry=entry,
        record=record,
        confidence=confidence(record["alpha"]),
        totals=sum(by_class.values(), Counter()),
        by_class=[(names[k] if k < len(names) else k, by_class[k]) for k in sorted(by_class)],
        plot=_plot(record),
    )


def _plot(record: Record) -> Markup:
    """Draw accuracy against radius where each example has one, and the shares of the votes."""
    with plot("The smoothed classifier's votes", size=(5.4, 3.35)) as drawn:
        (axes,) = drawn.axes
        if record["fixed_size"]:
            radii = np.sort(record["smoothed_radii"])
            grid = np.linspace(0, 1.03 * max(radii[-1], record["threat"]["radius"]) or 1, 200)
            shares = 1 - np.searchsorted(radii, grid, side="right") / len(radii)
            axes.plot(grid, 100 * shares, color=SMOOTHED)
            axes.axvline(record["threat"]["radius"], color=CLEAN, linewidth=0.8)
            axes.set(xlabel="radius", ylabel="smoothed certified accuracy (%)", ylim=(0, 102))
        else:
            axes.hist(np.divide(record["votes"], record["draws"]), 25, range=(0, 1), color=SMOOTHED)
            axes.set(xlabel="the label's share of the votes", ylabel="examples")
    return drawn.html
