"""Folders of IDX files, as MNIST, Fashion-MNIST, KMNIST and EMNIST come."""

import gzip
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np
from torch import Tensor

from margrave.core.errors import InputError
from margrave.data.found import Found
from margrave.data.labels import classes_counted
from margrave.data.limits import check_expansion, check_shape
from margrave.data.split import Split
from margrave.data.storage import read_rows, reading, store

NAME = re.compile(r"(.*-)?(train|t10k|test)-(images|labels)[-.]idx\d[-.]ubyte(\.gz)?")
UNSIGNED_BYTES = b"\0\0\x08"
GZIP = b"\x1f\x8b"


def holds_idx(folder: Path) -> bool:
    return any(NAME.fullmatch(path.name) for path in folder.glob("*ubyte*"))


def read_idx_folder(folder: Path) -> Found:
    splits = {"train": _split(folder, "train"), "test": _split(folder, "t10k", "test")}
    labels = {name: split.labels for name, split in splits.items()}
    return Found(splits, classes=classes_counted(labels, folder))


def _split(folder: Path, *names: str) -> Split:
    images_path, labels_path = _find(folder, names, "images"), _find(folder, names, "labels")
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{images_path} holds {len(images):,} images, but {labels_path.name} holds "
            f"{len(labels):,} labels."
        )
    return Split(images, labels[:].long())


def _find(folder: Path, names: tuple[str, ...], content: str) -> Path:
    matches = {
        match[1]: path
        for path in sorted(folder.iterdir(), reverse=True)  # So an unpacked copy wins.
        if (match := NAME.fullmatch(path.name)) and match[2] in names and match[3] == content
        if path.is_file() and not path.name.startswith(".")
    }
    if not matches:
        axes = 3 if content == "images" else 1
        raise InputError(f"{folder} has no file {names[0]}-{content}-idx{axes}-ubyte or .gz of it.")
    if len(matches) > 1:
        found = ", ".join(sorted(path.name for path in matches.values()))
        raise InputError(f"{folder} holds several data sets ({found}). Keep one in a folder.")
    return next(iter(matches.values()))


def _read_idx(path: Path, axes: int) -> Tensor:
    with reading(path, "an IDX file"), path.open("rb") as raw:
        packed = raw.peek(2).startswith(GZIP)
        file = cast(IO[bytes], gzip.GzipFile(fileobj=raw) if packed else raw)
        header = file.read(4 + 4 * axes)
        if len(header) < 4 + 4 * axes or header[:4] != UNSIGNED_BYTES + bytes([axes]):
            raise InputError(f"{path} does not start as an IDX file of bytes with {axes} axes.")
        shape = struct.unpack(f">{axes}I", header[4:])
        check_shape(shape, path)
        if packed:
            check_expansion(math.prod(shape), path)
        elif (held := path.stat().st_size - len(header)) < math.prod(shape):
            raise InputError(
                f"{path} is truncated: its header promises {math.prod(shape):,} bytes, but it "
                f"holds {held:,}."
            )
        grey = (shape[0], 1, *shape[1:]) if axes == 3 else shape
        return store(_rows(file, grey, path), grey, np.uint8, [path])


def _rows(file: IO[bytes], shape: tuple[int, ...], path: Path) -> Iterator[np.ndarray]:
    with reading(path, "an IDX file"):
        yield from read_rows(file, shape, np.dtype(np.uint8), path)
        if file.read(1):  # Reading to the end also makes gzip test its checksum.
            raise InputError(f"{path} holds more than the {shape[0]:,} examples in its header.")
