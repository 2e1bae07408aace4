"""The data on which a trained model is judged: read as its own were, and without its training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.data import held_out
from margrave.data.dividing import Files, copies_warning, divide
from margrave.data.held_out import Choice
from margrave.data.loading import moments, recognised
from margrave.data.seen import INCOMPLETE, Seen
from margrave.data.tables import TIE_OPTIONS
from margrave.runs.lineage import cannot_change, seen_by_position
from margrave.runs.resuming import same_scale

SPLIT_OPTIONS = ("seed", "test", "validation")

UNRECORDED_RUN = (
    "This run did not record its examples. If its data have changed since it was trained, "
    "examples that trained it may be among those judged."
)
CHANGED_TABLE = (
    "The table has changed since this run was trained, so the figures are probably too high. "
    "Train it again."
)
UNRECORDED_EXPORT = (
    "This file does not record which examples trained the model, so its own test examples are "
    "unknown. They are those judged only if the data and --seed are those of its training."
)


@dataclass(frozen=True)
class Training:
    """What is known of a model's training: at most one of ``seen`` and ``shipped``.

    A run has ``seen`` and its export has ``shipped``. Those of format version 1 have neither,
    though like the later ones they were split ``by_margrave``. The ``deviations`` of its
    training rows are the one trace that such a run kept of a table.
    """

    source: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    input_shape: tuple[int, ...] = ()
    deviations: Any = None
    by_margrave: bool = False
    seen: Seen | None = None
    shipped: Mapping[str, Any] | None = None

    @property
    def needs_seed(self) -> bool:
        """Whether only the user can know the seed that drew the test examples."""
        return self.by_margrave and not (self.source or self.seen or self.shipped)

    def choose(self, files: Files, given: Mapping[str, Any]) -> Choice:
        """Choose the test examples. ``given`` holds the options that the user has just set."""
        self._check_applied(files, given)
        drawn = "test" in given or "seed" in given
        drawn |= not self.by_margrave and any(key in given for key in TIE_OPTIONS)
        if self.shipped:
            return held_out.for_export(files, self.shipped, drawn=drawn)
        if not self.by_margrave:
            return held_out.for_foreign_model(files, drawn=drawn)
        same_source = str(files.source) == self.source
        seen = self.seen
        own_split = all(
            self.options.get(key) == given[key] for key in SPLIT_OPTIONS if key in given
        )
        if seen is None and self.source and not (same_source and own_split):
            own_data = {"source": self.source, "options": self.options}
            seen = seen_by_position(own_data, self.input_shape)
        if seen is None:
            return self._by_position(files, is_own=same_source and own_split)
        seen = recognised(seen, files)
        choice = held_out.for_trained(files, seen, drawn=drawn, same_source=same_source)
        if self.seen is None:
            lines = (UNRECORDED_RUN if line == INCOMPLETE else line for line in choice.warnings)
            choice = replace(choice, warnings=tuple(lines))
        return choice

    def _by_position(self, files: Files, *, is_own: bool) -> Choice:
        """Draw as version 1 did, which is right if these are the model's data, unchanged."""
        parts = divide(files, by_position=True)
        choice = Choice(parts.test)
        if not (is_own or files.test_name):
            choice = held_out.by_seed(files, by_position=True)
        choice = choice.warning(*copies_warning(parts.copies(), len(parts.test)))
        if self.needs_seed:
            return choice if files.test_name else choice.warning(UNRECORDED_EXPORT)
        if is_own and cannot_change(files):
            return choice
        if is_own and self.deviations is not None and len(parts.train) > 1:
            now = moments(parts.train.split)[1]
            if not same_scale(self.deviations, now.where(now > 0, 1.0)):
                choice = choice.warning(CHANGED_TABLE)
        return choice.warning(UNRECORDED_RUN)

    def _check_applied(self, files: Files, given: Mapping[str, Any]) -> None:
        changed = [key for key in given if given[key] != self.options.get(key)]
        for key in ("validation", *TIE_OPTIONS):
            if key in changed and self.by_margrave:
                raise InputError(f"data.{key} has no effect on a model that is already trained.")
        if "seed" in changed and files.test_name:
            cause = f"{files.source} has its own test examples, so the seed cannot draw others."
            if self.seen or self.shipped or self.source:
                raise InputError(cause)
            note(cause)
