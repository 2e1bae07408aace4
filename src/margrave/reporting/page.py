"""The report: one HTML file that needs no network and runs no script."""

import math
from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path

from jinja2 import UndefinedError
from markupsafe import Markup

from margrave import __version__
from margrave.core.errors import InputError
from margrave.core.files import write_text
from margrave.reporting import smoothed
from margrave.reporting.curves import comparison_plot, radius_plot, training_plot
from margrave.reporting.drawing import PALETTE, render
from margrave.reporting.entry import MOST_CLASSES, Entry, Record

# Each is a module of this package that offers ``section(analysis, history) -> str``.
ANALYSES = ("low_rank", "attention")
_SIGNS_OF_DAMAGE = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    UndefinedError,
)


def write_report(entries: Sequence[Entry], path: str | PathLike[str]) -> None:
    """Write a page with a section for each entry, after a comparison if there are several."""
    sections = [_section(entry, number) for number, entry in enumerate(entries, 1)]
    page = render(
        "report.html",
        entries=entries,
        sections=sections,
        comparison=comparison_plot(entries) if len(entries) > 1 else None,
        palette=PALETTE,
        version=__version__,
    )
    write_text(Path(path), page)


def _section(entry: Entry, number: int) -> Markup:
    try:
        return render(
            "entry.html",
            entry=entry,
            number=number,
            most_classes=MOST_CLASSES,
            radius_plot=radius_plot(entry) if entry.judged else None,
            smoothed=smoothed.section(entry, entry.smoothed) if entry.smoothed else None,
            training_plot=training_plot(entry.history),
            ledger=_ledger(entry.certificate["ledger"]) if entry.certificate else [],
            analyses=[
                Markup(import_module(f"{__package__}.{key}").section(analysis, entry.history))
                for key, analysis in entry.analyses.items()
                if key in ANALYSES
            ],
        )
    except _SIGNS_OF_DAMAGE as error:
        raise InputError(f"The results of {entry.name} are damaged: {error!r}.") from error


def _ledger(rows: Sequence[Record]) -> list[Record]:
    """Give each layer's factor a bar, whose length is its logarithm."""
    sizes = [math.log(min(max(float(row["norm"]), 1e-300), 1e300)) for row in rows]
    longest = max([math.log(2), *map(abs, sizes)])
    return [{**row, "bar": size / longest} for row, size in zip(rows, sizes, strict=True)]
