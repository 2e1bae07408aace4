"""The report's section on attention: how steep each layer is, and where it looks."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from margrave.auditing.pictures import png_text
from margrave.core.files import check_version
from margrave.reporting.drawing import PALETTE, log_scale, plot, render
from margrave.reporting.entry import Record

VERSION = 1
MAPS = {"q": "query", "k": "key", "v": "value"}
SLOPES = {"ball_bound": "bound on the ball", "bound": "bound at the point", "measured": "measured"}


def section(analysis: Record, history: Sequence[Record]) -> Markup:
    check_version(analysis["version"], VERSION, "The analysis of attention")
    return render(
        "attention.html",
        analysis=analysis,
        plot=_plot(analysis["layers"]),
        pictures=[_pictures(example) for example in analysis["examples"]],
    )


def _plot(layers: Sequence[Record]) -> Markup:
    bounded = {depth: layer for depth, layer in enumerate(layers, 1) if layer.get("measured")}
    with plot("Attention by layer", panels=1 + bool(bounded), size=(5, 2.8)) as drawn:
        heads, slopes = drawn.axes[0], drawn.axes[-1]
        for index, (role, name) in enumerate(MAPS.items()):
            points = [
                (depth + 0.15 * (index - 1), value)
                for depth, layer in enumerate(layers, 1)
                for value in layer["singular_values"][role]
            ]
            heads.plot(*np.array(points).reshape(-1, 2).T, "o", ms=3, alpha=0.8, label=name)
        heads.set(title="largest singular value of each head", ylim=(0, None))
        if bounded:
            for colour, (key, name) in zip(PALETTE[3:], SLOPES.items(), strict=False):
                values = [float(layer[key]) for layer in bounded.values()]
                slopes.plot(list(bounded), values, "o-", ms=3, color=colour, label=name)
            slopes.set(title="slope of the layer, in l2")
            log_scale(slopes)
        for axes in drawn.axes:
            axes.set(xlabel="layer", xlim=(0.5, len(layers) + 0.5))
            axes.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return drawn.html


def _pictures(example: Record) -> dict[str, dict[str, str]]:
    """Return titled PNGs for the clean and the attacked input. A layer's maps share one scale."""
    sides = {kind: example[kind] for kind in ("clean", "attacked")}
    pictures: dict[str, dict[str, str]] = {kind: {} for kind in sides}
    for kind, side in sides.items():
        if side["picture"] is not None:
            pictures[kind]["input"] = png_text(np.array(side["picture"], dtype=np.uint8))
        for depth, values in side["maps"].items():
            brightest = max(np.array(each["maps"][depth], float).max() for each in sides.values())
            shares = np.array(values, float) / (brightest or 1)
            pictures[kind][f"layer {depth}"] = png_text(colormaps["magma"](shares, bytes=True))
    return pictures
