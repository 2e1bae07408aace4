"""Folders of images by class, Tiny-ImageNet and ImageNet among them."""

from collections.abc import Sequence
from pathlib import Path

from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.data.found import SPLIT_NAMES, Found, visible
from margrave.data.images import files_under, is_image, read_images, survey
from margrave.data.labels import in_order, numbers_of
from margrave.data.split import Split
from margrave.data.storage import reading

# Kaggle's ImageNet keeps its splits three folders down, and the validation labels at the top.
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
KAGGLE_LABELS = "LOC_val_solution.csv"
TINY_IMAGENET_LABELS = "val_annotations.txt"


def read_image_folder(root: Path, size: Sequence[int] | None) -> Found:
    listed = {name: _labelled_files(folder) for name, folder in _split_folders(root).items()}
    images = {
        name: kept
        for name, files in listed.items()
        if (kept := {path: label for path, label in files.items() if is_image(path)})
    }
    if not images:
        raise InputError(
            f"Found no data in {root}. Images go in one folder for each class; other folders may "
            "hold IDX, CIFAR .bin or .npy files, or tables named train and test."
        )
    if strays := [path for files in listed.values() for path in files if not is_image(path)]:
        note(f"Skipped {len(strays):,} files that are not images, such as {strays[0]}.")
    defining = images.get("train", next(iter(images.values())))
    classes = in_order(set(defining.values()))
    labels = {
        name: numbers_of(list(files.values()), classes, f"The {name} folder of {root}")
        for name, files in images.items()
    }
    shape, deep = survey(list(defining), size)
    splits = {
        name: Split(read_images(list(files), shape, deep=deep), labels[name])
        for name, files in images.items()
    }
    return Found(splits, classes=classes)


def _split_folders(root: Path) -> dict[str, Path]:
    if (root / KAGGLE_IMAGES).is_dir():
        root = root / KAGGLE_IMAGES
    folders = [path for path in visible(root) if path.is_dir()]
    named = [
        (SPLIT_NAMES[key], path) for path in folders if (key := path.name.lower()) in SPLIT_NAMES
    ]
    # "valid" beside "invalid" is a class: a split has folders of its own.
    if not any(child.is_dir() for _, path in named for child in visible(path)):
        return {"train": root}
    if len(dict(named)) < len(named):
        found = ", ".join(path.name for _, path in named)
        raise InputError(f"{root} has two folders for the same split, among {found}.")
    return dict(named)


def _labelled_files(folder: Path) -> dict[Path, str]:
    """Return the class of each file. A split without labels, as ImageNet's test, has none."""
    classes = [path for path in visible(folder) if path.is_dir()]
    if [path.name for path in classes] not in ([], ["images"]):
        if loose := [path for path in visible(folder) if is_image(path)]:
            note(f"Skipped {len(loose):,} images outside the class folders, such as {loose[0]}.")
        return {path: each.name for each in classes for path in files_under(each)}
    kaggle_labels = folder.joinpath("../../../..", KAGGLE_LABELS).resolve()
    if (folder / TINY_IMAGENET_LABELS).is_file():
        return _annotated(folder, folder / TINY_IMAGENET_LABELS)
    if folder.match(f"{KAGGLE_IMAGES}/val") and kaggle_labels.is_file():
        return _annotated(folder, kaggle_labels)
    if folder.name.lower() in SPLIT_NAMES:
        note(f"Skipped {folder}, which has no class folders.")
    return {}


def _annotated(folder: Path, annotations: Path) -> dict[Path, str]:
    """Read lines that start with an image's name and its class."""
    with reading(annotations, "a list of images and classes"):
        lines = annotations.read_text(encoding="utf-8-sig").replace(",", " ").splitlines()
    rows = [line.split() for line in lines]
    classes = {Path(row[0]).stem: row[1] for row in rows if len(row) > 1}
    images = [path for path in files_under(folder) if is_image(path)]
    if missing := [path for path in images if path.stem not in classes]:
        raise InputError(f"{annotations} gives no class for {missing[0].name}.")
    return {path: classes[path.stem] for path in images}
