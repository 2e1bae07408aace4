"""Whether a training may go on, or counts as done: only if nothing that shaped it has changed."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from margrave.core.contents import digest
from margrave.core.errors import InputError
from margrave.core.identity import model_identity
from margrave.data.dividing import Keyed
from margrave.data.held_out import changes
from margrave.data.identity import digest_of
from margrave.data.seen import Seen
from margrave.recipes.describing import comparable
from margrave.recipes.overrides import flattened
from margrave.recipes.reading import read_toml
from margrave.runs.folder import RunFolder
from margrave.threats.threat import Threat

# These change nothing that is trained, so a resumed run may differ in them.
_FREE_KEYS = (
    *("certify.", "audit.", "train.checkpoint_seconds", "train.tensorboard", "data.guessed"),
    *("smoothing.alpha", "smoothing.max_draws", "smoothing.draws", "smoothing.seed"),
    "plugins",
)
# These only say where something is. Its content is compared in their place.
PATH_KEYS = (
    "data.source",
    "data.generated.source",
    "train.init",
    ".teacher",
    "pretrained.source",
    "pretrained.weights",
)
_PARTS = {
    "labels": "the examples' labels or their order have changed",
    "generated": "the generated examples have changed",
    "box": "the threat's box has changed",
    "scale": "the threat's scale has changed",
    "test": "its test examples have changed",
    "split": "other examples trained a model that it learns from, so its splits have changed",
}


@dataclass(frozen=True)
class Plan:
    """What a run folder keeps of a training. ``parents`` are the runs that it learns from."""

    recipe: dict[str, Any]
    facts: dict[str, Any]
    seen: Seen
    parents: Mapping[str, Path]


def training_identity(
    given: Mapping[str, Keyed],
    used: Mapping[str, Keyed],
    threat: Threat,
    models: Mapping[str, nn.Module],
) -> dict[str, str | None]:
    """Hash what a recipe only names. ``given`` are the splits as loaded, ``used`` as trained on."""
    train, record = given["train"].split, threat.record()
    # The data's own rules follow from the examples, so only the user's join the scale.
    rules = threat.rules
    is_set = rules and (rules.categories or any(rule.limits for rule in rules.columns))
    return {
        "labels": digest([labelled_digest(*given.values()), train.classes, train.features]),
        "generated": labelled_digest(used["generated"]) if "generated" in used else None,
        "box": digest([json.dumps(record["box"])]),
        "scale": digest(map(json.dumps, [record["scale"], *([record["rules"]] if is_set else [])])),
        "split": labelled_digest(used["train"], used["validation"]),
        "test": labelled_digest(used["test"]),
        **{key: model_identity(model, train.input_shape) for key, model in models.items()},
    }


def check_same(folder: RunFolder, plan: Plan) -> None:
    """Refuse to treat the training in ``folder`` as that of ``plan`` if the two differ."""
    facts, path = folder.facts(), folder.path / "recipe.toml"
    before, now = map(flattened, comparable(read_toml(path), plan.recipe))
    settings = [
        f"  {key} was {before.get(key, 'unset')!r}, and is now {now.get(key, 'unset')!r}"
        for key in sorted(before | now)
        if before.get(key) != now.get(key)
        and not key.startswith(_FREE_KEYS)
        and not (facts["identity"] and key.endswith(PATH_KEYS) and key in before and key in now)
    ]
    contents = _changed_contents(folder, facts, plan)
    # A picked recipe holds the data's mean and deviation, which follow from the examples.
    chosen = [line for line in settings if not line.startswith(("  model.mean", "  model.std"))]
    if not chosen and (cause := next(contents, None)):
        lines = [
            f"Cannot resume {folder.path}: {cause}.",
            "Restore what it began with, or train anew with --overwrite or another --out.",
        ]
    elif settings:
        lines = [f"Cannot resume {folder.path}: the recipe changed.", *settings]
        lines.append(f"To go on as it began, give {path} as the recipe.")
    else:
        return
    if RunFolder(folder.path.parent).exists():
        lines.append(f"To keep the run that it was to replace, delete {folder.path}.")
    raise InputError("\n".join(lines))


def _changed_contents(folder: RunFolder, facts: Mapping[str, Any], plan: Plan) -> Iterator[str]:
    stored, now = facts["identity"], dict(plan.facts["identity"])
    if stored is None:
        yield from _changed_since_version_1(facts, plan.facts)
        return
    if stored.get("labels") != now["labels"]:
        known = folder.seen().examples
        if len(known) and (changed := changes(known, plan.seen.examples)):
            yield f"the examples have changed ({changed})"
    if folder.is_finished():
        # A run that began from its own folder has replaced the weights that it began from.
        del now["split"], now["test"]
        for key, parent in plan.parents.items():
            if parent.resolve() == folder.path.resolve():
                del now[key]
    for key in sorted(now, key=lambda key: key in ("split", "test")):
        if stored.get(key) != now[key]:
            yield _PARTS.get(key, f"the weights of {key} have changed")


def _changed_since_version_1(facts: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    if facts["input_shape"] != list(now["input_shape"]):
        yield "the inputs' shape has changed"
    if facts["classes"] != list(now["classes"]):
        yield "the classes have changed"
    if facts["threat"]["box"] != now["threat"]["box"]:
        yield _PARTS["box"]
    if not same_scale(facts["threat"]["scale"], now["threat"]["scale"]):
        yield "the examples or the threat's scale have changed"


def same_scale(stored: Any, now: Any) -> bool:
    """Compare deviations, which another machine may round in another way."""
    if stored is None or now is None:
        return stored is now
    stored, now = (torch.as_tensor(each, dtype=torch.float64) for each in (stored, now))
    return stored.shape == now.shape and torch.allclose(stored, now, rtol=1e-6, atol=0)


def labelled_digest(*parts: Keyed) -> str:
    """Hash examples with their labels, in order."""
    return digest_of(*(each for part in parts for each in (part.keys, part.split.labels)))
