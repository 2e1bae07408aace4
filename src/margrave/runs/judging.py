"""Certify and audit a model on a data set, and keep the results in a run folder."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from margrave.auditing.cascade import audit
from margrave.auditing.intervals import confidence_interval
from margrave.auditing.record import Audit
from margrave.certificates.prove import certify
from margrave.certificates.record import Certificate
from margrave.core.collectives import is_main, on_main
from margrave.core.files import write_json, write_tensors
from margrave.core.judging import to_model
from margrave.core.threat import Threat, unit_name
from margrave.data.split import Data, Split
from margrave.layers.attention import analysis as attention
from margrave.layers.low_rank import diagnostics as low_rank
from margrave.recipes.schema import CertifyTable, JudgementTable, Recipe
from margrave.runs.folder import VERSION, RunFolder
from margrave.runs.results import Results, case_name, summary

ANALYSED_EXAMPLES = 8


@dataclass(frozen=True)
class Judge:
    """Its methods return the entry of results.json that they add."""

    model: nn.Module
    data: Data
    threat: Threat
    folder: RunFolder

    def certify(self, table: CertifyTable) -> dict[str, Any]:
        examples = self.data.test.subset(slice(table.limit))
        certificate = certify(
            self.model, examples, self.threat, effort=table.effort, level=table.level
        )
        return self._store_certificate(certificate, table.effort)

    def audit(
        self, table: JudgementTable, *, seed: int, resume: bool
    ) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """Return the entries of the audit's certificate, if it has one, and of the audit."""
        effort, results = table.effort, Results(self.folder)
        examples = self.data.test.subset(slice(table.limit))
        entry = self._entry("audit", effort, len(examples)) | {"seed": seed}
        path = results.path(entry)
        partial = path.with_suffix(".progress")
        if not resume:
            on_main(lambda: partial.unlink(missing_ok=True))
        found = audit(self.model, examples, self.threat, effort=effort, seed=seed, resume=partial)
        record = found.record()
        entry |= {
            "warnings": list(found.warnings),
            "clean_accuracy": found.clean_accuracy,
            "attacked_accuracy": found.attacked_accuracy,
            **{name: record[name] for name in ("forward_passes", "backward_passes", "intervals")},
        }

        def store() -> None:
            broken = {"broken": found.broken, "adversarial": found.adversarial[found.broken]}
            write_tensors(path.with_suffix(".safetensors"), broken, {"version": str(VERSION)})
            results.store(entry, record)

        on_main(store)
        proved = self._store_certificate(found.certificate, effort) if found.certificate else None
        if is_main():
            self._analyse(examples, found)
        return proved, entry

    def as_recipe_says(self, recipe: Recipe, *, resume: bool) -> dict[str, Any]:
        """Audit, and certify too where the recipe wants another certificate than the audit's."""
        table, count = recipe.certify, len(self.data.test)
        proved, attacked = self.audit(recipe.audit, seed=recipe.train.seed, resume=resume)
        wanted = table.effort, table.level, min(table.limit or count, count)
        if proved and wanted != (proved["effort"], proved["level"], proved["examples"]):
            proved = self.certify(table)
        return summary(proved, attacked)

    def _entry(self, kind: str, effort: str, examples: int) -> dict[str, Any]:
        data = {"source": self.data.source, "options": self.data.options}
        return {
            "kind": kind,
            "case": case_name(self.threat, data),
            "data": self.data.source,
            "norm": self.threat.norm,
            "radius": self.threat.radius,
            "units": unit_name(self.threat.scale),
            "effort": effort,
            "examples": examples,
        }

    def _store_certificate(self, certificate: Certificate, effort: str) -> dict[str, Any]:
        record = certificate.record()
        entry = self._entry("certificate", effort, record["examples"])
        figures = ("clean_accuracy", "certified_accuracy", "global_certified_accuracy")
        entry |= {name: record[name] for name in (*figures, "bound", "level", "hash", "warnings")}
        entry["intervals"] = {
            name: confidence_interval(record[name], record["examples"]) for name in figures
        }
        on_main(lambda: Results(self.folder).store(entry, record))
        return entry

    def _analyse(self, examples: Split, found: Audit) -> None:
        """Store what the report shows of ranks and attention, on examples that an attack moved."""
        first = examples.batch(slice(256))[0]
        moved = (found.adversarial[: len(first)].to(first) != first).flatten(1).any(1)
        chosen = (~moved).argsort(stable=True)[:ANALYSED_EXAMPLES]
        inputs, labels = examples.batch(chosen)
        inputs, attacked = (
            to_model(each, self.model) for each in (inputs, found.adversarial[chosen])
        )
        analyses = {
            "low_rank": low_rank.analyse(self.model, examples.input_shape, inputs),
            "attention": attention.analyse(
                self.model, inputs, attacked, labels.to(inputs.device), self.threat
            ),
        }
        if kept := {name: each for name, each in analyses.items() if each}:
            write_json(self.folder.path / "analyses.json", {"version": VERSION, "analyses": kept})
