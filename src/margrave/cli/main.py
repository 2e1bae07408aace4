"""The entry point: commands, exit codes, and errors without tracebacks.

Commands import torch only when they run, so that ``--help`` answers at once.
"""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

from margrave import __version__
from margrave.cli import audit, certify, export, predict, recipes, report, run, sweep, train
from margrave.cli.output import BAD_INPUT, BROKEN_CERTIFICATE
from margrave.core.errors import MargraveError, MargraveWarning, SoundnessError
from margrave.core.memory import keep_freed_memory

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.command()(train.train)
app.command()(certify.certify)
app.command()(audit.audit)
app.command()(predict.predict)
app.command()(export.export)
app.command()(report.report)
app.command()(sweep.sweep)
app.command()(recipes.recipes)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"margrave {__version__}")
        raise typer.Exit


@app.callback()
def margrave(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train robust classifiers, prove how robust they are, and attack them to check."""


def _tell(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(message, file=sys.stderr)


def main() -> None:
    keep_freed_memory()
    usual = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
        if issubclass(category, MargraveWarning):
            _tell(f"Warning: {message}")
        else:
            usual(message, category, *rest, **options)

    warnings.showwarning = show_warning
    try:
        app(prog_name="margrave")
    except MargraveError as error:
        _tell(f"Error: {error}")
        sys.exit(BROKEN_CERTIFICATE if isinstance(error, SoundnessError) else BAD_INPUT)
    finally:
        warnings.showwarning = usual
