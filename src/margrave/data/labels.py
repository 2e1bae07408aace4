"""From the labels in files to class numbers and names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.core.text import listed
from margrave.data.limits import MAX_CLASSES
from margrave.data.options import Reading
from margrave.data.split import Split

WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,18}")


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def key_of(name: str) -> str:
    """Return what two spellings of a name share: letter case, width and spacing do not count."""
    return tidy(unicodedata.normalize("NFKC", name).replace("_", " ")).casefold()


def numbered(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(count))


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sort class names, by value if all are whole numbers."""
    ordered = sorted(names)
    if all(WHOLE_NUMBER.fullmatch(name) for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


def classes_and_labels(
    texts: Mapping[str, Sequence[str]], sources: Mapping[str, object], how: Reading
) -> tuple[tuple[str, ...], dict[str, Tensor]]:
    """Number each split's text labels. A class takes its most common spelling in training."""
    first = "train" if "train" in texts else next(iter(texts))
    names: dict[str, str] = {}
    for name, _ in Counter(texts[first]).most_common():
        names.setdefault(key_of(name), tidy(name))
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"{sources[first]} has {len(names):,} classes; the limit is {MAX_CLASSES:,}."
        )
    classes = tuple(names[key] for key in in_order(names))
    if how.option("exact_labels"):
        texts = {name: list(map(tidy, each)) for name, each in texts.items()}
        classes = in_order(set(texts[first]))
    elif merged := _merged(texts):
        how.warn(
            f"In {sources[first]}, labels that differ only in letter case or spacing are one "
            f"class: {'; '.join(map(listed, merged[:5]))}"
            + (f"; and {len(merged) - 5:,} more such classes" if len(merged) > 5 else "")
            + ". To keep them apart, set data.exact_labels=true."
        )
    return classes, {name: numbers_of(each, classes, sources[name]) for name, each in texts.items()}


def _merged(texts: Mapping[str, Sequence[str]]) -> list[list[str]]:
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for labels in texts.values():
        for label, count in Counter(labels).items():
            spellings[key_of(label)][tidy(label)] += count
    return [
        [name for name, _ in each.most_common()] for each in spellings.values() if len(each) > 1
    ]


def numbers_of(labels: Sequence[str], classes: Sequence[str], source: object) -> Tensor:
    """Look up each text label in ``classes``: as it is spelt, else in any letter case."""
    exact = {name: index for index, name in enumerate(classes)}
    loose = {key_of(name): index for name, index in exact.items()}
    numbers = {name: exact.get(name, loose.get(key_of(name))) for name in set(labels)}
    if unknown := sorted(name for name, number in numbers.items() if number is None):
        known = ", ".join(classes[:10]) + (", …" if len(classes) > 10 else "")
        raise InputError(f"{source} has the class {unknown[0]!r}, which is not among: {known}.")
    return torch.tensor([numbers[name] for name in labels], dtype=torch.long)


def classes_counted(labels: Mapping[str, Tensor], source: object) -> tuple[str, ...]:
    """Return the classes of labels that count from 0, as the training labels define them."""
    defining = labels.get("train", next(iter(labels.values())))
    count = _count_classes(defining[(defining >= 0) & (defining < MAX_CLASSES)])
    for name, numbers in labels.items():
        wrong = ((numbers < 0) | (numbers >= count)).nonzero()
        if len(wrong):
            first = int(wrong[0])
            raise InputError(
                f"Example {first} of the {name} labels in {source} is {int(numbers[first])}, "
                f"out of range: the other labels count classes from 0 to {count - 1}."
            )
    return numbered(count)


def _count_classes(labels: Tensor) -> int:
    """Count up to the largest label, unless a few stray ones lie beyond an unused number."""
    counts = labels.bincount(minlength=1)
    unused = (counts[1:] == 0).nonzero()
    if len(unused) and (gap := int(unused[0]) + 1) > 1:
        used = counts[:gap][counts[:gap] > 0]
        if 2 * counts[gap:].sum() < used.min():
            return gap
    return len(counts)


def relabel(split: Split, classes: Sequence[str], source: object) -> Split:
    """Renumber a split's labels for ``classes`` by name, unless they only count from 0."""
    if split.classes is None or tuple(classes) == split.classes:
        return split
    present, positions = split.labels.unique(return_inverse=True)
    names = [split.classes[label] for label in present.tolist()]
    if split.classes == numbered(len(split.classes)) and not set(names) <= set(classes):
        return replace(split, classes=tuple(classes))
    labels = numbers_of(names, classes, source)[positions]
    return replace(split, labels=labels, classes=tuple(classes))
