"""Classes from labels that people typed, and did not always spell alike."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from margrave.core.text import listed
from margrave.data.labels import classes_named, in_order, key_of, numbers_of, tidy
from margrave.data.options import Reading


def classes_and_labels(
    texts: Mapping[str, Sequence[str]], sources: Mapping[str, object], how: Reading
) -> tuple[tuple[str, ...], dict[str, Tensor]]:
    """Number the labels of each split. The training split decides the classes."""
    first = "train" if "train" in texts else next(iter(texts))
    classes = classes_named(texts[first], sources[first])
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
