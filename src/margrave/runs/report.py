"""Gather what a report shows from results in memory or from run folders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from margrave.auditing.record import Audit
from margrave.certificates.record import Certificate
from margrave.core.collectives import on_main
from margrave.core.errors import InputError, MargraveError, warn
from margrave.core.writable import check_writable
from margrave.reporting.entry import Entry
from margrave.reporting.page import write_report
from margrave.runs.analyses import read_analyses
from margrave.runs.fitting import Run
from margrave.runs.folder import RunFolder
from margrave.runs.judgement import Case, summary
from margrave.runs.rechecking import Rechecker
from margrave.runs.results import Results
from margrave.smoothing.record import SmoothedCertificate

Reported = Audit | Certificate | SmoothedCertificate | Run | str | os.PathLike[str]


def report(results: Reported | Sequence[Reported], path: str | os.PathLike[str]) -> Path:
    """Write one offline HTML page on an audit, a certificate, a run folder, or a list of them.

    A folder's figures are first checked against its weights and data as they are now.
    """
    write_page(results, Path(path))
    return Path(path)


def write_page(results: Reported | Sequence[Reported], path: Path) -> list[str]:
    """Do the work of ``report``. Return what it has to say of figures that are not current."""
    listed = results if isinstance(results, list | tuple) else [results]
    if not listed:
        raise InputError("There is nothing to report on.")

    def write() -> list[str]:
        check_writable(path, "report")
        numbers = [f" {n}" if len(listed) > 1 else "" for n in range(1, len(listed) + 1)]
        entries = [e for each, n in zip(listed, numbers, strict=True) for e in _entries(each, n)]
        write_report(entries, path)
        return list(dict.fromkeys(line for entry in entries for line in entry.caveats))

    return on_main(write)


def report_on_folder(results: Results, path: Path) -> None:
    """Write the page on results that have just been rechecked."""
    check_writable(path, "report")
    write_report(_folder_entries(results), path)


def _entries(result: object, number: str) -> list[Entry]:
    if isinstance(result, Audit):
        certificate = result.certificate.record() if result.certificate else None
        return [Entry(f"Audit{number}", None, [], certificate, result.record(), {})]
    if isinstance(result, Certificate):
        return [Entry(f"Certificate{number}", None, [], result.record(), None, {})]
    if isinstance(result, SmoothedCertificate):
        return [Entry(f"Smoothed certificate{number}", smoothed=result.record())]
    if isinstance(result, Run):
        if result.folder is None:
            return [Entry(f"Training{number}", None, result.history, None, None, {})]
        result = result.folder
    if isinstance(result, str | os.PathLike):
        return _folder_entries(_rechecked(RunFolder(Path(result))))
    raise InputError(
        f"Cannot report on a {type(result).__name__}: give an audit, certificate or run."
    )


def _rechecked(folder: RunFolder) -> Results:
    """Recheck a folder's results, and keep its own index and page true."""
    folder.facts()
    stored = Results.read(folder)
    rechecker = Rechecker(
        folder, stored.judgements[-1].case.model_source if stored.judgements else None
    )
    results = rechecker.rechecked(stored)
    if results != stored:
        try:
            with folder.locked():
                # Another command may have added to them before the lock was ours.
                results = rechecker.rechecked(Results.read(folder))
                results.write()
                if (page := folder.path / "report.html").exists():
                    report_on_folder(results, page)
        except MargraveError as error:
            warn(f"The files in {folder.path} still show earlier figures as current. {error}")
    return results


def _folder_entries(results: Results) -> list[Entry]:
    """Return an entry for each case that is shown. The first also tells of the training."""
    folder, lead = results.folder, results.leading_case()
    name = folder.path.resolve().name
    first = _case_entry(results, lead, name) if lead else Entry(name)
    caveats = [*first.caveats, *results.left_out()]
    entries = [
        replace(first, recipe=folder.recipe_text(), history=folder.history(), caveats=caveats)
    ]
    others = [case for case in results.cases() if case != lead and case.status != "outdated"]
    for case in sorted(others, key=lambda case: case.status != "current"):
        title = f"{name} on {Path(case.data or 'other data').name}, {case.norm} {case.radius:.4g}"
        title += f", smoothed with σ {case.sigma:g}" if case.sigma else ""
        entries.append(_case_entry(results, case, title))
    return entries


def _case_entry(results: Results, case: Case, title: str) -> Entry:
    best, facts = results.most_thorough(case), results.folder.facts()
    records = {kind: results.record(judgement) for kind, judgement in best.items()}
    analysed, analyses = read_analyses(results.folder)
    is_version_1 = case.test_identity is None
    has_analyses = analysed == case.case or (analysed is None and is_version_1 and case.own_data)
    return Entry(
        title,
        certificate=records.get("certificate"),
        audit=records.get("audit"),
        smoothed=records.get("smoothed_certificate"),
        smoothed_audit=records.get("smoothed_audit"),
        analyses=analyses if has_analyses else {},
        summary=summary(best),
        judgements=[each.entry() for each in results.of_case(case)],
        caveats=results.caveats(case),
        # A certificate of version 1 holds no names, but the run knows them.
        classes=facts["classes"] if is_version_1 and (case.own_data or facts["model"]) else (),
    )
