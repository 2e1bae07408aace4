"""The report's section on ranks, sizes and condition numbers."""

from collections.abc import Sequence

from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator, PercentFormatter

from margrave.core.files import check_version
from margrave.reporting.drawing import PALETTE, log_scale, plot, render
from margrave.reporting.entry import Record

VERSION = 1
LOGGED = "condition/"


def section(analysis: Record, history: Sequence[Record]) -> Markup:
    check_version(analysis["version"], VERSION, "The analysis of ranks")
    return render("low_rank.html", analysis=analysis, plot=_plot(analysis["layers"], history))


def _plot(layers: Sequence[Record], history: Sequence[Record]) -> Markup:
    logged = any(key.startswith(LOGGED) for row in history for key in row)
    named = len(layers) <= len(PALETTE)
    with plot("Spectral energy and condition numbers", panels=1 + logged, size=(5, 2.8)) as drawn:
        energy, conditions = drawn.axes[0], drawn.axes[-1]
        for index, layer in enumerate(layers):
            colour = PALETTE[index] if named else colormaps["viridis"](index / len(layers))
            shares = [rank / layer["rank"] for rank in layer["ranks"]]
            energy.plot([0, *shares], [0, *layer["energy"]], color=colour, label=layer["name"])
            key = LOGGED + layer["name"]
            if points := [(row["epoch"], float(row[key])) for row in history if key in row]:
                marker = "o" if len(points) < 8 else ""
                conditions.plot(*zip(*points, strict=True), marker=marker, ms=3, color=colour)
        title = "spectral energy kept" + ("" if named else ", first layer dark to last light")
        energy.set(title=title, xlabel="share of the layer's rank", xlim=(0, 1), ylim=(0, 1.02))
        for axis in (energy.xaxis, energy.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        if named:
            energy.legend(energy.lines, [layer["name"] for layer in layers], loc="lower right")
        if logged:
            conditions.set(title="condition number by layer", xlabel="epoch")
            conditions.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            if conditions.dataLim.ymax > 20:
                log_scale(conditions)
            else:
                conditions.set_ylim(1, 1.02 * max(1, conditions.dataLim.ymax))
    return drawn.html
