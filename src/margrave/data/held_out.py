"""Choose the examples on which a trained model is judged, and say what that choice leaves out."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.data.dividing import Files, Keyed, copies_warning, divide, lone_classes_warning
from margrave.data.sampling import occurrence
from margrave.data.seen import INCOMPLETE, Seen, marked_keys, set_digest, trained_warning

# Reading more than this only to count copies would take longer than most judgements.
MOST_BYTES_SEARCHED_FOR_COPIES = 2**31


@dataclass(frozen=True, eq=False)
class Choice:
    test: Keyed
    warnings: tuple[str, ...] = ()

    def warning(self, *lines: str) -> "Choice":
        return Choice(self.test, (*self.warnings, *lines))


def for_foreign_model(files: Files, *, drawn: bool) -> Choice:
    """Choose for a model whose training is unknown: all examples, unless they are ``drawn``."""
    if files.test_name:
        test, train = files.keyed(files.test_name), files.splits.get("train")
        if not train or train.stored.nbytes > MOST_BYTES_SEARCHED_FOR_COPIES:
            return Choice(test)
        return Choice(test).warning(*copies_warning(divide(files).copies(), len(test)))
    return by_seed(files) if drawn else Choice(files.keyed("train"))


def by_seed(files: Files, *, by_position: bool = False) -> Choice:
    test, total = divide(files, by_position=by_position).test, len(files.splits["train"])
    if len(test) == total:
        return Choice(test)
    return Choice(test).warning(
        f"{len(test):,} of the {total:,} examples were drawn as test examples, with the seed "
        f"{files.options['seed']}. --set data.test=1 takes them all."
    )


def for_trained(files: Files, seen: Seen, *, drawn: bool, same_source: bool) -> Choice:
    """Choose for a model whose training is known, and leave out what trained it.

    ``drawn`` says that the user asked for another split than the model's own. ``same_source``
    says that the files are where the model's data were, whatever they hold now.
    """
    if files.test_name:
        choice = _fixed(files, seen, same_source)
    elif drawn and not torch.equal(divide(files).test.keys, seen.test):
        choice = by_seed(files)
    else:
        choice = _own(files, seen, same_source) or Choice(files.keyed("train"))
    choice = _without_trained(choice, seen)
    if not same_source and _may_be_converted(files, seen):
        choice = choice.warning(
            f"These data hold {len(seen.examples):,} examples, as the model's own did, but most "
            "have other values. If they are its own, rounded or converted, then most of them "
            "trained it, and the figures are too high."
        )
    if same_source and (strange := int((~choice.test.among(seen.examples)).sum())):
        present = torch.cat([files.keyed(name).keys for name in files.splits])
        missing = torch.isin(seen.examples, seen.trained) & ~torch.isin(seen.examples, present)
        if missing.any():
            choice = choice.warning(
                f"{int(missing.sum()):,} examples that trained this model are no longer in the "
                f"data, and {strange:,} of those judged are new. If these were only edited or read "
                "in another way, the figures are too high."
            )
    return choice if seen.complete else choice.warning(INCOMPLETE)


def for_export(files: Files, record: Mapping[str, Any], *, drawn: bool) -> Choice:
    """Choose for an export, whose record finds its test examples only in unchanged data."""
    everything = files.keyed(files.test_name or "train")
    test = None
    for candidate in (everything, _drawn_test(files)):
        if candidate and set_digest(candidate.keys) == record.get("test"):
            test = candidate.keys
    if test is None and (marked := marked_keys(record, everything.keys)) is not None:
        test = marked.sort().values  # Keys are hashes, so their order is as good as a random one.
    if test is None:
        return for_foreign_model(files, drawn=drawn).warning(
            "These are not exactly the data that this model was trained with, so its own test "
            "examples are unknown. If some of these examples trained it, the figures are too high."
        )
    trained, complete = everything.keys[~everything.among(test)], bool(record.get("complete"))
    seen = Seen(trained, (), complete, everything.keys, test)
    copies = record.get("copies")
    return for_trained(files, seen, drawn=drawn, same_source=False).warning(
        *copies_warning(copies if isinstance(copies, int) else 0, len(test))
    )


def changes(before: Tensor, now: Tensor) -> str | None:
    """Say how many examples were added and removed, or return None if there were none."""
    before, now = _distinct(before), _distinct(now)
    added, removed = (int((~torch.isin(a, b)).sum()) for a, b in ((now, before), (before, now)))
    return f"{added:,} added, {removed:,} removed" if added or removed else None


def _fixed(files: Files, seen: Seen, same_source: bool) -> Choice:
    choice = Choice(files.keyed(files.test_name or "test"))
    unseen = choice.test.keys[~choice.test.among(seen.trained) | choice.test.among(seen.test)]
    if same_source and (changed := changes(seen.test, unseen)):
        return choice.warning(f"The test examples have changed since training: {changed}.")
    return choice


def _own(files: Files, seen: Seen, same_source: bool) -> Choice | None:
    """Return the model's own test examples, in their order, if these are its own data."""
    pool = files.keyed("train")
    if not len(seen.test):
        return None
    if not same_source and not _mostly_among(seen.examples, pool):
        return None
    test = _drawn_test(files)
    if test is None or not torch.equal(test.keys, seen.test):
        test = pool.subset(_positions(seen.test, pool.keys))
    choice = Choice(test).warning(*lone_classes_warning(files))
    if not len(test):
        # Files that were edited in place may still be in the order that the seed drew from.
        return by_seed(files) if same_source and _drawn_test(files) else None
    if changed := changes(seen.examples, pool.keys):
        return choice.warning(
            f"The data have changed since training: {changed}. Only the model's own test examples "
            f"are judged, {len(test):,} of {len(seen.test):,}. --set data.test=1 judges all that "
            "did not train it."
        )
    return choice


def _may_be_converted(files: Files, seen: Seen) -> bool:
    """Saving data with fewer digits or as JPEG changes every key. Only their number is left."""
    if files.test_name or len(files.splits["train"]) != len(seen.examples):
        return False
    return not _mostly_among(seen.examples, files.keyed("train"))


def _mostly_among(keys: Tensor, pool: Keyed) -> bool:
    return bool(2 * torch.isin(keys, pool.keys).sum() > len(keys))


def _drawn_test(files: Files) -> Keyed | None:
    with suppress(InputError):  # There may be too few examples to draw from.
        return None if files.test_name else divide(files).test
    return None


def _without_trained(choice: Choice, seen: Seen) -> Choice:
    """Leave out what trained the model, apart from the copies that its own test split had."""
    test = choice.test
    trained = test.among(seen.trained)
    dropped = trained & ~test.among(seen.test)
    if trained.all():
        return choice.warning(trained_warning(len(test), len(test)))
    if dropped.any():
        choice = replace(choice, test=test.subset(~dropped)).warning(
            f"{int(dropped.sum()):,} of the {len(test):,} examples trained this model or chose its "
            f"epoch, and are left out. The other {int((~dropped).sum()):,} are judged."
        )
    return choice.warning(*copies_warning(int((trained & ~dropped).sum()), len(choice.test)))


def _distinct(keys: Tensor) -> Tensor:
    """Give the second, third, ... copy of an example a key of its own."""
    return keys ^ occurrence(keys)


def _positions(wanted: Tensor, keys: Tensor) -> Tensor:
    """Return where each of ``wanted`` is among ``keys``, and skip those that are not."""
    wanted, (ordered, order) = _distinct(wanted), _distinct(keys).sort()
    return order[torch.searchsorted(ordered, wanted[torch.isin(wanted, ordered)])]
