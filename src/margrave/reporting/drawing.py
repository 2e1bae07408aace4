"""The look that all pages share: plots as embedded images, and escaping templates."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from margrave.core import figures

CLEAN, ATTACKED, CERTIFIED = "#5b6575", "#c8501e", "#16795c"
SMOOTHED = "#6b4fbb"
PALETTE = ("#2563b0", "#c8501e", "#16795c", "#8a4fb0", "#b08500", "#1291a8", "#c2407e", "#5b6575")

_STYLE: dict[Any, Any] = {
    # A dollar sign in a user's name must not start a formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "margrave",
    "font.size": 9,
    "text.color": "#1d2430",
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.edgecolor": "#c3c9d2",
    "axes.labelcolor": CLEAN,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": CLEAN,
    "ytick.color": CLEAN,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.linewidth": 1.8,
}


@dataclass
class Plot:
    """A figure to draw on. After its ``with`` block, ``html`` holds it as an image."""

    figure: Figure
    axes: list[Any]
    html: Markup = Markup()  # noqa: RUF009 (a string, so immutable)


@contextmanager
def plot(
    description: str, *, panels: int = 1, columns: int = 3, size: tuple[float, float] = (3.6, 2.5)
) -> Iterator[Plot]:
    """Draw ``panels`` plots of ``size`` inches each. Formulas are off: see ``log_scale``."""
    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser sets the text, with fonts that may know more scripts than matplotlib's.
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        drawn = Plot(figure, [figure.add_subplot(rows, columns, n + 1) for n in range(panels)])
        yield drawn
        file = io.StringIO()
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    # XML forbids control characters, and one in a name would blank the whole image.
    svg = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", file.getvalue()).encode(errors="replace")
    drawn.html = Markup('<img class="plot" alt="{}" src="data:image/svg+xml;base64,{}">').format(
        description, base64.b64encode(svg).decode()
    )


def log_scale(axes: Any) -> None:
    """Make the y axis logarithmic, with plain labels in place of matplotlib's formulas."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def percent(value: float | str | None, kind: str = "clean", decimals: int = 1) -> str:
    """Write a share, rounded as its ``kind`` of accuracy must be."""
    if value is None or not math.isfinite(float(value)):
        return "–"
    return figures.percent(float(value), figures.ROUNDINGS[kind], decimals)


def number(
    value: float | str | None, digits: int = 4, rounding: figures.Rounding = "nearest"
) -> str:
    if value is None:
        return "–"
    return figures.significant(float(value), rounding, digits).replace("inf", "∞")


_TEMPLATES = Environment(
    loader=PackageLoader("margrave.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    percent=percent, number=number, interval=figures.interval, thousands="{:,}".format
)


def render(template: str, /, **values: Any) -> Markup:
    """Fill a file of templates/. Every value is escaped unless it is Markup, as plots are."""
    return Markup(_TEMPLATES.get_template(template).render(**values))
