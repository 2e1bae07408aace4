"""Warn where an accuracy could be had without telling the classes apart."""

from collections.abc import Sequence

from torch import Tensor

from margrave.core.figures import percent
from margrave.core.text import first_few

MOST_NAMED = 5
# A class is rare if the largest has more than this many times its examples.
RARE = 3


def has_rare_class(sizes: Sequence[int]) -> bool:
    present = [size for size in sizes if size]
    return bool(present) and max(present) > RARE * min(present)


def baseline_warnings(
    labels: Tensor, predictions: Tensor, classes: Sequence[str] | None
) -> list[str]:
    """Compare the model's answers with those of a constant classifier, which no attack can move."""
    labels, predictions, count = labels.cpu(), predictions.cpu(), len(labels)
    present, sizes = labels.unique(return_counts=True)

    def name(label: int) -> str:
        return repr(classes[label]) if classes and 0 <= label < len(classes) else str(label)

    majority = name(int(present[sizes.argmax()]))
    if len(present) == 1:
        return [
            f"The judged examples ({count:,}) hold only one class, {majority}. A model that "
            "always gives that answer would score 100%."
        ]
    warnings = []
    if missed := sorted(set(present.tolist()) - set(predictions.unique().tolist())):
        names = first_few(list(map(name, missed)), MOST_NAMED)
        subject = f"The class {names} is" if len(missed) == 1 else f"The classes {names} are"
        warnings.append(f"{subject} never predicted on these {count:,} examples.")
    largest, correct = int(sizes.max()), int((predictions == labels).sum())
    # A model that finds a rare class pays for it in accuracy, and is no constant one in disguise.
    recalls = [(predictions[labels == each] == each).double().mean() for each in present]
    finds_the_rare = has_rare_class(sizes.tolist()) and sum(recalls) >= 1.2
    if largest >= correct and not finds_the_rare:
        warnings.append(
            f"The model does no better than the majority class: always answering {majority} "
            f"scores {percent(largest / count)} on these {count:,} examples under any threat, and "
            f"the model's clean accuracy is {percent(correct / count)}."
        )
    return warnings
