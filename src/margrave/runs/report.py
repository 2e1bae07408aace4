"""Gather what a report shows from results in memory or from run folders."""

import os
from collections.abc import Sequence
from pathlib import Path

from margrave.auditing.record import Audit
from margrave.certificates.record import Certificate
from margrave.core.collectives import on_main
from margrave.core.errors import InputError
from margrave.core.files import read_json
from margrave.reporting.entry import Entry
from margrave.reporting.page import write_report
from margrave.runs.folder import VERSION, RunFolder
from margrave.runs.results import Results
from margrave.runs.training import Run

Reported = Audit | Certificate | Run | str | os.PathLike[str]


def report(results: Reported | Sequence[Reported], path: str | os.PathLike[str]) -> Path:
    """Write one offline HTML page on an audit, a certificate, a run folder, or a list of them."""
    listed = results if isinstance(results, list | tuple) else [results]
    if not listed:
        raise InputError("There is nothing to report on.")

    def write() -> None:
        numbers = [f" {n}" if len(listed) > 1 else "" for n in range(1, len(listed) + 1)]
        entries = [e for each, n in zip(listed, numbers, strict=True) for e in _entries(each, n)]
        write_report(entries, Path(path))

    on_main(write)
    return Path(path)


def _entries(result: object, number: str) -> list[Entry]:
    if isinstance(result, Audit):
        certificate = result.certificate.record() if result.certificate else None
        return [Entry(f"Audit{number}", None, [], certificate, result.record(), {})]
    if isinstance(result, Certificate):
        return [Entry(f"Certificate{number}", None, [], result.record(), None, {})]
    if isinstance(result, Run):
        if result.folder is None:
            return [Entry(f"Training{number}", None, result.history, None, None, {})]
        result = result.folder
    if isinstance(result, str | os.PathLike):
        return _folder_entries(RunFolder(Path(result)))
    raise InputError(
        f"Cannot report on a {type(result).__name__}: give an audit, certificate or run."
    )


def _folder_entries(folder: RunFolder) -> list[Entry]:
    """Return one entry for each threat and data set. The first also tells of the training."""
    folder.facts()
    results, stored = Results(folder), folder.path / "analyses.json"
    analyses = read_json(stored, version=VERSION)["analyses"] if stored.exists() else {}
    name = folder.path.resolve().name
    entries: list[Entry] = []
    for best in list(results.best().values()) or [{}]:
        records = {kind: results.record(entry) for kind, entry in best.items()}
        judged = records.get("certificate"), records.get("audit")
        if entries:
            case = next(iter(best.values()))
            title = f"{name}, {case['norm']} {case['radius']:.4g}"
            entries.append(Entry(title, None, [], *judged, {}))
        else:
            entries.append(Entry(name, folder.recipe_text(), folder.history(), *judged, analyses))
    return entries
