"""Make the splits that the files do not define. Copies of an example stay in one split."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.core.text import listed
from margrave.data.found import Found
from margrave.data.grouping import Ties, leak_warnings
from margrave.data.identity import example_keys
from margrave.data.sampling import draw, occurrence
from margrave.data.split import Split

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
MOST_VALIDATION_EXAMPLES = 5000


@dataclass(frozen=True, eq=False)
class Keyed:
    """A split with the key of each of its examples."""

    split: Split
    keys: Tensor

    @classmethod
    def of(cls, split: Split) -> "Keyed":
        return cls(split, example_keys(split))

    def __len__(self) -> int:
        return len(self.keys)

    def subset(self, indices: Tensor | slice) -> "Keyed":
        return Keyed(self.split.subset(indices), self.keys[indices])

    def among(self, keys: Tensor) -> Tensor:
        """Return a mask on the examples whose key is one of ``keys``."""
        return torch.isin(self.keys, keys)


@dataclass(frozen=True, eq=False, kw_only=True)
class Files(Found):
    """What a source holds, in the order of its files, and the options that it was read with."""

    source: str | Path
    options: dict[str, Any]
    _keyed: dict[str, Keyed] = field(default_factory=dict, init=False, repr=False)

    def keyed(self, name: str) -> Keyed:
        if name not in self._keyed:
            self._keyed[name] = Keyed.of(self.splits[name].subset(slice(None)))
        return self._keyed[name]

    @property
    def test_name(self) -> str | None:
        """The split that the files set aside for testing, if they do."""
        return next((name for name in ("test", "validation") if self.splits.get(name)), None)

    @property
    def first(self) -> Split:
        return next(iter(self.splits.values()))


@dataclass(frozen=True, eq=False)
class Division:
    train: Keyed
    validation: Keyed
    test: Keyed

    def copies(self) -> int:
        """Count the test examples whose input also trains the model or chooses its epoch."""
        return int(self.test.among(torch.cat([self.train.keys, self.validation.keys])).sum())


def divide(files: Files, *, avoid: Tensor | None = None, by_position: bool = False) -> Division:
    """Return the three splits. Test examples that are drawn have no key in ``avoid``, if possible.

    ``by_position`` ignores copies, as the runs of format version 1 did.
    """
    options, seed = files.options, files.options["seed"]
    ties = files.ties.get("train", Ties())
    none = Keyed(files.first.subset(slice(0)), torch.zeros(0, dtype=torch.long))
    train = files.keyed("train") if "train" in files.splits else none
    if files.test_name:
        test = files.keyed(files.test_name)
    elif options.get("test") == 1:
        train, test = none, train
    else:
        share = options.get("test", TEST_SHARE)
        order, held = _draw(train, share, seed, by_position, ties)
        if ties.decide_splits and not held.any():
            key = "time" if "time" in options else "group"
            raise InputError(
                f"data.{key} leaves nothing to test on: all rows of {files.source} "
                + ("are in one group." if key == "group" else "or their groups begin at one time.")
            )
        if not held.any():
            # With only a few distinct inputs, copies must be parted. A warning then counts them.
            order, held = _draw(train, share, seed, by_position=True)
        if not held.any():
            raise InputError(
                f"{files.source} has {len(train)} examples, too few to set some aside. "
                "To judge a trained model on all of them, set data.test=1."
            )
        if avoid is not None and not ties.decide_splits:
            held = _avoiding(train, order, held, avoid)
        train, test = _parts(train, order, held)
    if files.test_name == "test" and "validation" in files.splits and "validation" not in options:
        shuffled = train.subset(draw(train.split.labels, 0, seed)[0])
        return Division(shuffled, files.keyed("validation"), test)
    train, held_out = with_validation(train, options.get("validation"), seed, by_position, ties)
    return Division(train, held_out, test)


def with_validation(
    examples: Keyed,
    share: float | None,
    seed: int,
    by_position: bool = False,
    ties: Ties | None = None,
) -> tuple[Keyed, Keyed]:
    if share is None:
        share = min(VALIDATION_SHARE, MOST_VALIDATION_EXAMPLES / max(1, len(examples)))
    return _parts(examples, *_draw(examples, share, seed, by_position, ties))


def copies_warning(copies: int, total: int) -> list[str]:
    if not copies:
        return []
    return [
        f"{copies:,} of the {total:,} test examples are copies of training or validation examples, "
        "which makes the figures too high."
    ]


def ties_warning(files: Files, test: Split) -> list[str]:
    rows = torch.arange(len(test)) if test.rows is None else test.rows
    return leak_warnings(files.ties, files.test_name or "train", rows)


def lone_classes_warning(files: Files) -> list[str]:
    """Name the classes that are too small to be both trained on and tested."""
    if files.test_name or files.options.get("test") == 1:
        return []
    lone = (files.splits["train"].labels.bincount() == 1).nonzero().flatten().tolist()
    if not lone:
        return []
    return [
        "A class with only one example cannot be both trained on and tested: "
        f"{listed([files.classes[label] for label in lone])}."
    ]


def _parts(examples: Keyed, order: Tensor, held: Tensor) -> tuple[Keyed, Keyed]:
    return examples.subset(order[~held[order]]), examples.subset(order[held[order]])


def _draw(
    examples: Keyed, share: float, seed: int, by_position: bool, ties: Ties | None = None
) -> tuple[Tensor, Tensor]:
    """Draw among the distinct inputs and let their copies follow, unless ``by_position``."""
    labels = examples.split.labels
    order, held = draw(labels, share, seed)
    if ties and (rows := examples.split.rows) is not None:
        if ties.decide_splits:
            return order, ties.held(rows, labels, share, seed)
        if ties.copies is not None:
            examples = Keyed(examples.split, ties.copies[rows])
    originals = (occurrence(examples.keys) == 0).nonzero().flatten()
    if by_position or len(originals) == len(examples):
        return order, held
    drawn = originals[draw(labels[originals], share, seed)[1]]
    held = examples.among(examples.keys[drawn])
    # A class that consists of copies of one input stays where it can be learnt.
    lost = ~torch.isin(labels, labels[~held])
    return order, held & ~examples.among(examples.keys[lost])


def _avoiding(examples: Keyed, order: Tensor, held: Tensor, avoid: Tensor) -> Tensor:
    """Exchange held examples whose keys are in ``avoid`` for others of their class."""
    labels, allowed = examples.split.labels, ~examples.among(avoid)
    if allowed[held].all():
        return held
    candidates = torch.cat([order[(held & allowed)[order]], order[(~held & allowed)[order]]])
    quota = labels[held].bincount(minlength=int(labels.max()) + 1)
    chosen = candidates[occurrence(labels[candidates]) < quota[labels[candidates]]]
    return examples.among(examples.keys[chosen]) if len(chosen) else held
