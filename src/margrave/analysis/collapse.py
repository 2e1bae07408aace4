"""Read what interval training logs: the states of its ReLUs, and a collapse to one answer."""

from collections.abc import Mapping
from typing import Any

STATES = ("active", "dead", "unstable")


def unit_shares(row: Mapping[str, Any]) -> str | None:
    """Say which shares of the ReLUs were always on, always off or either, in an epoch's boxes."""
    if "units_active" not in row:
        return None
    return ", ".join(f"{abs(row[f'units_{state}']):.0%} {state}" for state in STATES)


def collapse_warning(row: Mapping[str, Any]) -> str | None:
    """Warn of an epoch in which every batch got a single answer."""
    if row.get("commonest_answer", 0) < 0.999:
        return None
    units = f" (units: {shares})" if (shares := unit_shares(row)) else ""
    return (
        f"The network collapsed to a constant classifier: in epoch {row['epoch']} it gave all "
        f"training examples one answer{units}. Use a smaller radius, a longer train.ramp or more "
        "epochs; or give the clean or attacked loss more weight, with a fit term or mtl_ibp."
    )
