"""Results on standard output, for people or as JSON."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import typer

BAD_INPUT = 2
REQUIREMENT_MISSED = 3
BROKEN_CERTIFICATE = 4


def show(result: Mapping[str, Any], lines: list[str], *, as_json: bool) -> None:
    from margrave.core.collectives import is_main
    from margrave.core.files import to_json

    if is_main():
        print(to_json(result) if as_json else "\n".join(lines))


def show_judgement(result: Mapping[str, Any], *, as_json: bool) -> None:
    from margrave.core.progress import note

    for warning in result["warnings"]:
        note(f"Warning: {warning}")
    lines = [
        f"Threat              {result['norm']} radius {result['radius']:.4g}, in {result['units']}",
        f"Clean accuracy      {result['clean_accuracy']:.2%} of {result['examples']:,} examples",
    ]
    if result["certified_accuracy"] is None:
        lines.append("Certified accuracy  none: this model cannot be bounded")
    else:
        lines.append(
            f"Certified accuracy  {result['certified_accuracy']:.2%}, a proved floor "
            f"({result['global_certified_accuracy']:.2%} by the global bound alone)"
        )
    if result["attacked_accuracy"] is not None:
        low, high = result["intervals"]["attacked_accuracy"]
        lines.append(
            f"Attacked accuracy   {result['attacked_accuracy']:.2%} of "
            f"{result['audited_examples']:,}, a ceiling ({result['audit_effort']} audit; "
            f"95% interval {low:.1%} to {high:.1%})"
        )
    show(result, [*lines, f"Report              {result['report']}"], as_json=as_json)


def enforce(require: float | None, result: Mapping[str, Any], kind: str) -> None:
    """Exit with its own code if the ``kind`` of accuracy is below what the user requires."""
    from margrave.core.progress import note

    reached = result[f"{kind}_accuracy"]
    if require is not None and reached < require:
        note(f"The {kind} accuracy, {reached:.2%}, is below the required {require:.2%}.")
        raise typer.Exit(REQUIREMENT_MISSED)


@contextmanager
def resumable() -> Iterator[None]:
    """Tell a user who stops the work how to go on, and exit as the signal would have."""
    try:
        yield
    except KeyboardInterrupt as stop:
        print("Stopped. Run the same command with --resume to continue.", file=sys.stderr)
        raise typer.Exit(128 + getattr(stop, "number", 2)) from None
