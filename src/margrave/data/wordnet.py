"""The names behind WordNet ids such as n01440764, from lists that the user already has."""

import re
from importlib.util import find_spec
from pathlib import Path

from margrave.data.storage import reading

WORDNET_ID = re.compile(r"n\d{8}(?!\w)|n\d{8}(?=_)")
# Kaggle's ImageNet and Tiny-ImageNet come with one line for each id: the id, then its names.
LISTS_BESIDE_DATA = ("LOC_synset_mapping.txt", "words.txt", "synset_words.txt")
ADVICE = (
    "WordNet ids are matched by the list that timm holds (pip install --no-deps timm), or by a "
    f"{' or '.join(LISTS_BESIDE_DATA[:2])} in the data's folder."
)


def wordnet_id(name: str) -> str | None:
    """Return the id that a class name begins with, as in n02085620 or n02085620-Chihuahua."""
    found = WORDNET_ID.match(name)
    return found[0] if found else None


def wordnet_names(source: str | Path) -> dict[str, str]:
    """Return the synonyms of each id that is known here, with commas between them."""
    paths = [*_of_timm("imagenet_synset_to_lemma.txt")]
    if isinstance(source, Path):
        paths += [folder / name for folder in (source.parent, source) for name in LISTS_BESIDE_DATA]
    lines = [line.split(maxsplit=1) for path in paths for line in _lines(path)]
    return {line[0]: line[1] for line in lines if len(line) == 2}


def imagenet_ids() -> list[str]:
    """Return the ids of ImageNet's 1,000 classes in their usual order, if timm is installed."""
    return [line for path in _of_timm("imagenet_synsets.txt") for line in _lines(path)]


def _of_timm(name: str) -> list[Path]:
    # Importing timm would need torchvision, and only its text files are wanted.
    spec = find_spec("timm")
    folders = (spec.submodule_search_locations if spec else None) or []
    return [Path(folder, "data", "_info", name) for folder in folders]


def _lines(path: Path) -> list[str]:
    with reading(path, "a list of WordNet ids"):
        text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    return [line.strip() for line in text.splitlines() if line.strip()]
