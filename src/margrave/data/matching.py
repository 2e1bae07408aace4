"""Which output of a model stands for each class of the data."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from margrave.core.errors import InputError
from margrave.core.text import listed
from margrave.data import wordnet
from margrave.data.cifar import holds_cifar
from margrave.data.dividing import Files
from margrave.data.labels import WHOLE_NUMBER, key_of, numbered
from margrave.data.split import Split

IMAGENET_CLASSES = 1000

# The outputs that each class of the data could be. More than one is an ambiguity.
Candidates = dict[str, list[int]]


def matched(
    test: Split, files: Files, names: Sequence[str] | None, outputs: int
) -> tuple[Split, list[str]]:
    """Renumber ``test`` for a model with these class ``names``, and return the guesses made.

    The option ``classes`` lists the outputs' names, or maps classes of the data to outputs.
    """
    option = files.options.get("classes")
    mapping = option if isinstance(option, Mapping) else {}
    if isinstance(option, list):
        if len(option) != outputs:
            raise InputError(f"data.classes names {len(option)} classes; the model has {outputs}.")
        names = [str(name) for name in option]
    if not names or len(names) != outputs or _are_placeholders(names):
        names = None
    if names and tuple(names) == files.classes and not mapping:
        return test, []
    labels = torch.cat([split.labels for split in files.splits.values()]).unique().tolist()
    present = [files.classes[label] for label in labels]
    find = _finder(names or ())
    given = {
        name: _given(name, mapping[name], find, outputs) for name in present if name in mapping
    }
    rest = [name for name in present if name not in given]
    found, guesses = _by_name(rest, files, names, find, outputs)
    counts_from_zero = files.classes == numbered(len(files.classes))
    if rest and (not any(found.values()) or (counts_from_zero and not all(found.values()))):
        found, guesses = _by_number(rest, files, names, outputs, may_guess=not given)
    found |= given
    table = torch.zeros(len(files.classes), dtype=torch.long)
    for label in test.labels.unique().tolist():
        table[label] = _only(files.classes[label], found, names, outputs)
    if names is None:
        taken = {each[0]: name for name, each in reversed(found.items()) if len(each) == 1}
        names = [taken.get(output, str(output)) for output in range(outputs)]
    guesses += _merged({name: found[name] for name in rest if found.get(name)}, names)
    return replace(test, labels=table[test.labels], classes=tuple(names)), guesses


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(name in (str(at), f"LABEL_{at}") for at, name in enumerate(names))


def _finder(names: Sequence[str]) -> Callable[[str], list[int]]:
    """Return a search for the outputs with a name: whole or as a synonym, then in any spelling."""
    tiers: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
    for output, name in enumerate(names):
        synonyms = {*_synonyms(name), wordnet.wordnet_id(name) or name}
        keys = ({name}, synonyms, {key_of(name)}, set(map(key_of, synonyms)))
        for tier, spellings in zip(tiers, keys, strict=True):
            for spelling in spellings:
                tier[spelling].append(output)

    def find(name: str) -> list[int]:
        wanted = zip(tiers, (name, name, key_of(name), key_of(name)), strict=True)
        if found := next((tier[key] for tier, key in wanted if key in tier), None):
            return found
        # Two lists that only share a word, as "Paris, France" and "Paris, Texas" do, are no match.
        return sorted({at for each in _synonyms(name) for at in tiers[2].get(key_of(each), [])})

    return find


def _synonyms(name: str) -> list[str]:
    return [each.strip() for each in name.split(",")]


def _given(
    name: str, target: str | int, find: Callable[[str], list[int]], outputs: int
) -> list[int]:
    if found := find(str(target)) or _as_output(str(target), outputs):
        return found
    raise InputError(
        f"data.classes maps {name!r} to {target!r}, which is neither a class of the model nor an "
        f"output from 0 to {outputs - 1}."
    )


def _as_output(name: str, outputs: int) -> list[int]:
    return [int(name)] if WHOLE_NUMBER.fullmatch(name) and 0 <= int(name) < outputs else []


def _by_name(
    classes: list[str],
    files: Files,
    names: Sequence[str] | None,
    find: Callable[[str], list[int]],
    outputs: int,
) -> tuple[Candidates, list[str]]:
    found = {name: find(name) for name in classes}
    ids = {name: each for name in classes if not found[name] and (each := wordnet.wordnet_id(name))}
    if not ids:
        return found, []
    words = wordnet.wordnet_names(files.source)
    for name, each in ids.items():
        suffix = name.removeprefix(each).strip(" -_")
        found[name] = find(each) or find(words.get(each, suffix))
    order = sorted(set(ids.values())) if len(ids) == IMAGENET_CLASSES else wordnet.imagenet_ids()
    if len(order) != outputs:
        return found, []
    # ImageNet's order settles names that occur twice, as "crane" does, if the model follows it.
    can_check = names is not None and all(each in words for each in order)
    if can_check and sum(at in find(words[each]) for at, each in enumerate(order)) < outputs / 2:
        return found, []
    places = {each: at for at, each in enumerate(order)}
    found |= {name: [places[each]] for name, each in ids.items() if each in places}
    guess = "The classes are WordNet ids, and the model is assumed to have ImageNet's usual order."
    return found, [] if can_check else [guess]


def _by_number(
    classes: list[str], files: Files, names: Sequence[str] | None, outputs: int, *, may_guess: bool
) -> tuple[Candidates, list[str]]:
    """Match classes that share no name with the model: label 7 is output 7, or else by position."""
    found = {name: _as_output(name, outputs) for name in classes}
    if all(found.values()):
        if names is None:
            return found, []
    elif names is None and _numbers_its_classes(files.source) and len(files.classes) <= outputs:
        return {name: [at] for at, name in enumerate(files.classes)}, []
    elif may_guess and len(files.classes) == outputs:
        found = {name: [at] for at, name in enumerate(files.classes)}
    else:
        return (found if names is None else {}), []
    pairs = [
        f"{name!r} as {names[output]!r}" if names else f"{name!r} as output {output}"
        for name, (output,) in list(found.items())[:3]
    ]
    return found, [
        "The classes of the data are not named like the model's, so they were matched by position: "
        f"{', '.join(pairs)}{', …' if len(found) > 3 else ''}. {_advice(classes[0])}"
    ]


def _numbers_its_classes(source: str | Path) -> bool:
    """Tell whether the files give each named class a number, as CIFAR's do."""
    if isinstance(source, str):
        return True
    if source.is_file():
        return source.name.lower().endswith((".tar", ".tar.gz", ".tgz"))
    return any(map(holds_cifar, (source, *source.glob("*"))))


def _only(name: str, found: Candidates, names: Sequence[str] | None, outputs: int) -> int:
    candidates = found.get(name, [])
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = f"which is ambiguous: it names the outputs {' and '.join(map(str, candidates))}"
    elif names:
        cause = f"which is not among the model's: {listed(names)}"
    else:
        cause = f"but the model has {outputs} outputs, numbered from 0, and no names for them"
    advice = f" {wordnet.ADVICE}" if wordnet.wordnet_id(name) else ""
    raise InputError(f"The data has the class {name!r}, {cause}. {_advice(name)}{advice}")


def _merged(found: Candidates, names: Sequence[str]) -> list[str]:
    sharing = defaultdict(list)
    for name, candidates in found.items():
        sharing[candidates[0]].append(name)
    return [
        f"The classes {listed(each)} all count as the model's {names[output]!r}."
        for output, each in sharing.items()
        if len(each) > 1
    ]


def _advice(name: str) -> str:
    plain = name.replace("_", "").replace("-", "").isalnum()
    setting = f"data.classes.{name}=OUTPUT" if plain else f"'data.classes={{\"{name}\"=OUTPUT}}'"
    return f"Give each class its output, by name or number, with --set {setting}."
