"""Which examples count as having trained a run: its own, and those of the models it learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.dividing import Files, Keyed, divide
from margrave.data.encoding import features_of, is_plain, stored_columns
from margrave.data.identity import example_keys
from margrave.data.loading import LEARNT, divided, load_data, read_files, recognised
from margrave.data.seen import Seen
from margrave.data.sources import locate
from margrave.data.split import Data, Split
from margrave.objectives.objective import Objective
from margrave.recipes.reading import terms_of
from margrave.recipes.schema import Recipe
from margrave.runs.folder import RunFolder


def parents_named(recipe: Recipe) -> dict[str, Path]:
    """Return the runs that a recipe starts from or distils, by their keys."""
    named = {"train.init": recipe.train.init} | {
        f"objective.terms.{label}.teacher": options.get("teacher")
        for label, _, options in terms_of(recipe)
    }
    return {key: Path(str(path)) for key, path in named.items() if path}


def encoded_for(parents: Mapping[str, Path], data: Data) -> Data:
    """Read a table again by the encoding of the runs that a new one learns from."""
    for key, path in parents.items():
        guessed = RunFolder(path).facts()["data"]["options"].get("guessed", {})
        theirs, ours = stored_columns(guessed), data.columns
        if not (theirs and ours and data.source) or (is_plain(theirs) and is_plain(ours)):
            continue
        if theirs != ours and key == next(iter(parents)):
            options = data.options or {}
            learnt = {name: guessed[name] for name in LEARNT if name in guessed}
            data = load_data(data.source, **options | {"guessed": options["guessed"] | learnt})
        if features_of(data.columns or ()) != features_of(theirs):
            names = listed([column.name for column in theirs])
            raise InputError(f"The run of {key} takes other columns or categories: {names}.")
    return data


def teachers(objective: Objective) -> dict[str, nn.Module]:
    """Return the models that the terms of an objective hold, by their recipe keys."""
    return {
        f"objective.terms.{label}.teacher": teacher
        for label, term in objective.terms.items()
        if isinstance(teacher := getattr(term, "teacher", None), nn.Module)
    }


def seen_by_run(folder: RunFolder) -> Seen:
    """Return a run's record. Version 1 kept none, so its data as they are now must serve."""
    facts = folder.facts()
    if folder.has_record():
        return folder.seen()
    return seen_by_position(facts["data"], tuple(facts["input_shape"])) or Seen(complete=False)


def seen_by_position(own_data: Mapping[str, Any], shape: tuple[int, ...]) -> Seen | None:
    """Draw the splits of a version-1 run again. Return None if its data cannot be read."""
    try:
        source = locate(own_data["source"] or "")
        size = shape if len(shape) == 3 else None
        files = read_files(source, own_data["options"], size=size)
        parts = divide(files, by_position=True)
    except InputError:
        return None
    trained = torch.cat([parts.train.keys, parts.validation.keys])
    examples = torch.cat([trained, parts.test.keys])
    drawn = not files.test_name
    return Seen(trained.unique(), (shape,), cannot_change(files), examples, parts.test.keys, drawn)


def cannot_change(files: Files) -> bool:
    """A data set that is known by its name is embedded, or is checked whenever it is read."""
    return isinstance(files.source, str)


def inherited(records: Sequence[Seen], data: Data) -> Seen:
    """Join what trained the earlier models, as it would be found among ``data``."""
    joined = Seen().after(records)
    return recognised(joined, data.files) if data.files else joined


def avoiding(data: Data, earlier: Seen) -> Data:
    """Draw other test examples in place of those that trained an earlier model."""
    if data.files is None or data.files.test_name or not len(earlier.trained):
        return data
    leaked = int(Keyed.of(data.test).among(earlier.trained).sum())
    if not leaked:
        return data
    redrawn = divided(data.files, avoid=earlier.trained)
    if not Keyed.of(redrawn.test).among(earlier.trained).any():
        note(
            f"{leaked:,} of the {len(data.test):,} test examples trained a model that this one "
            f"learns from. The test examples are now {len(redrawn.test):,} that did not."
        )
    return redrawn


def without_test_examples(generated: Split, data: Data) -> Split:
    copies = Keyed.of(generated).among(example_keys(data.test))
    if copies.all():
        raise InputError("All the generated examples are copies of test examples.")
    if copies.any():
        note(f"{int(copies.sum()):,} generated examples are copies of test examples: left out.")
    return generated.subset(~copies)


def seen_in_training(
    parts: Mapping[str, Keyed], limit: int | None, earlier: Seen, data: Data
) -> Seen:
    """Return the record of a training on ``parts``: the data's splits, and any "generated"."""
    train, test = parts["train"], parts["test"]
    used = train.keys if limit is None else example_keys(train.split.sample(limit))
    others = [parts[name].keys for name in ("validation", "generated") if name in parts]
    own = Seen(
        trained=torch.cat([used, *others]),
        shapes=(data.input_shape,),
        examples=torch.cat([parts[name].keys for name in ("train", "validation", "test")]),
        drawn=not (data.files and data.files.test_name),
    )
    # Copies within the data are counted in a warning. What trained an earlier model is no test.
    kept = ~test.among(earlier.trained) | test.among(own.trained)
    return replace(own.after([earlier]), test=test.keys[kept] if kept.any() else test.keys)
