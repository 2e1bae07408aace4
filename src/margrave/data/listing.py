"""The image files below a folder, and a word on every file that is not read."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from margrave.core.progress import note
from margrave.core.text import listed
from margrave.data.found import name_of, visible
from margrave.data.images import is_image
from margrave.data.options import Reading

UNREAD_IMAGES = {".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".tga", ".ico"}
UNREAD_IMAGES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".dcm", ".exr", ".eps", ".pdf"}
TOOLS_FOLDER = re.compile(
    r"(?i)\.(git(hub)?|hg|svn|dvc|ipynb_checkpoints|(.+_)?cache|venv|tox|idea|vscode|thumbnails"
    r"|trash(es|-\d+)?|appledouble|temporaryitems|snapshots?|stversions|@__thumb)"
)


def files_under(folder: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield the files at any depth in order, hidden ones apart, and follow links to folders."""
    above = (*above, folder.resolve())
    entries = [(path, path.is_dir()) for path in visible(folder)]
    yield from (path for path, is_folder in entries if not is_folder)
    for inner in (path for path, is_folder in entries if is_folder):
        if inner.is_symlink() and any(each.is_relative_to(inner.resolve()) for each in above):
            note(f"Skipped {inner}, a link to a folder that holds it.")
        else:
            yield from files_under(inner, above)


def images_among(files: Sequence[Path], how: Reading) -> list[Path]:
    """Return the images that can be read, and name the other files."""
    skipped = [path for path in files if not is_image(path)]
    unread = [path for path in skipped if path.suffix.lower() in UNREAD_IMAGES]
    others = [path for path in skipped if path.suffix.lower() not in UNREAD_IMAGES]
    if unread:
        how.warn(
            f"Skipped images in formats that cannot be read ({_described(unread)}). "
            "Convert them to PNG or JPEG."
        )
    if others:
        note(f"Skipped files that are not named as images ({_described(others)}).")
    return [path for path in files if is_image(path)]


def warn_of_dotted_folders(folder: Path, how: Reading) -> None:
    """Name the folders of images that a leading dot hides, unless a tool made them."""
    dotted = [path for path in sorted(folder.glob(".*")) if not TOOLS_FOLDER.fullmatch(path.name)]
    if names := [name_of(path.name) for path in dotted if any(map(is_image, path.rglob("*")))]:
        how.warn(
            f"Left out of {folder}, as hidden by a leading dot: {listed(names)}. "
            "Rename a folder to use its images."
        )


def _described(paths: Sequence[Path]) -> str:
    """Count the files, and name a few, with one of each suffix first."""
    kinds = {path.suffix.lower(): path for path in reversed(paths)}
    shown = list(dict.fromkeys([*sorted(kinds.values()), *paths]))
    return f"{len(paths):,}: {listed([name_of(path) for path in shown[:5]])}" + (
        " and others" if len(paths) > 5 else ""
    )
