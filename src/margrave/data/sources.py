"""Recognise what a name or path holds, and hand it to its reader."""

from dataclasses import replace
from pathlib import Path

from margrave.core.errors import InputError
from margrave.core.text import listed
from margrave.data.arrays import holds_arrays, read_arrays
from margrave.data.catalogue import CATALOGUE, catalogue_name, fetch, read_digits
from margrave.data.cifar import holds_cifar, read_cifar
from margrave.data.folders import KAGGLE_IMAGES, read_image_folder
from margrave.data.found import Found, split_named, subfolders, visible
from margrave.data.idx import holds_idx, read_idx_folder
from margrave.data.images import is_image
from margrave.data.listing import warn_of_dotted_folders
from margrave.data.options import Log, Reading
from margrave.data.sheets import Sheet, is_table
from margrave.data.storage import reading
from margrave.data.tables import read_tables, split_tables

ARCHIVES = (".tar", ".tar.gz", ".tgz")
DEEPEST_WRAPPING = 3


def locate(source: str | Path) -> str | Path:
    """Return a data set's name, or an absolute path.

    A name beats a path that is spelt the same, unless that folder spares us a download.
    """
    path = Path(source).expanduser()
    name = "digits" if str(source) == "digits" else catalogue_name(str(source))
    with reading(path, "data"):
        exists = str(source) != "" and path.exists()
        is_copy = name != "digits" and path.is_dir() and (holds_idx(path) or holds_cifar(path))
    if name and not (exists and (isinstance(source, Path) or is_copy)):
        return name
    if not exists:
        raise InputError(
            f"There is no file or folder {str(source)!r}, and no data set of that name "
            f"({', '.join(['digits', *CATALOGUE])})."
        )
    return path.absolute().resolve() if path.is_dir() else path.parent.resolve() / path.name


def read(source: str | Path | Sheet, how: Reading) -> Found:
    """Read what ``locate`` returned, and say what was guessed, left out and ignored."""
    how = replace(how, log=Log())
    found = _read(source, how)
    # A size that the examples already have is no mistake, whatever their format.
    ignored = tuple(key for key in how.ignored() if key != "size")
    return replace(
        found, guesses=how.log.guesses, warnings=tuple(how.log.warnings), ignored=ignored
    )


def _read(source: str | Path | Sheet, how: Reading) -> Found:
    if isinstance(source, Sheet):
        return read_tables({"train": source}, how)
    if source == "digits":
        return read_digits()
    if isinstance(source, str):
        found = _read(fetch(source), how)
        return replace(found, classes=CATALOGUE[source].classes or found.classes)
    with reading(source, "data"):
        return _read_folder(source, how) if source.is_dir() else _read_file(source, how)


def _read_file(path: Path, how: Reading) -> Found:
    if is_table(path):
        return read_tables({"train": path}, how)
    if path.suffix.lower() in (".npz", ".npy"):
        return read_arrays(path, how)
    if path.name.lower().endswith(ARCHIVES):
        return read_cifar(path)
    raise InputError(
        f"Cannot tell from its name what {path} holds. Give a folder, a .csv, .tsv, .xlsx or "
        ".parquet table, an .npz or .npy file, or CIFAR's binary .tar.gz."
    )


def _read_folder(folder: Path, how: Reading) -> Found:
    for _ in range(DEEPEST_WRAPPING + 1):
        if holds_idx(folder):
            return read_idx_folder(folder)
        if holds_cifar(folder):
            return read_cifar(folder)
        inner = subfolders(folder)
        if len(inner) < 2 and holds_arrays(folder):
            return read_arrays(folder, how)
        if len(inner) < 2 and (tables := split_tables(folder, how)):
            return read_tables(tables, how)
        if len(inner) != 1 or not _only_wraps(inner[0]) or (folder / KAGGLE_IMAGES).is_dir():
            break
        if loose := [path.name for path in visible(folder) if is_image(path)]:
            how.warn(f"Read only {inner[0]}, and not the images beside it: {listed(loose, 3)}.")
        warn_of_dotted_folders(folder, how)
        folder = inner[0]
    return read_image_folder(folder, how)


def _only_wraps(folder: Path) -> bool:
    """Tell a folder that unpacking made, such as MNIST/raw, from a lone class or split."""
    return not split_named(folder.name) and (
        holds_idx(folder) or holds_cifar(folder) or bool(subfolders(folder))
    )
