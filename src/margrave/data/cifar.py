"""The binary versions of CIFAR-10 and CIFAR-100, as a folder or as the archive that holds it."""

import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from margrave.core.errors import InputError
from margrave.data.found import Found
from margrave.data.labels import numbered
from margrave.data.limits import check_expansion
from margrave.data.split import Split
from margrave.data.storage import reading

IMAGE = (3, 32, 32)
IMAGE_BYTES = 3 * 32 * 32
MAX_BYTES = 2**29


@dataclass(frozen=True)
class Layout:
    """The files of one set. A record is its label bytes, the finest last, then the pixels."""

    train: tuple[str, ...]
    test: str
    names: str
    classes: int
    label_bytes: int


CIFAR10 = Layout(
    tuple(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin", "batches.meta.txt", 10, 1
)
CIFAR100 = Layout(("train.bin",), "test.bin", "fine_label_names.txt", 100, 2)
RECORD_FILES = {name for each in (CIFAR10, CIFAR100) for name in (*each.train, each.test)}
FILES = RECORD_FILES | {CIFAR10.names, CIFAR100.names}
PICKLED_FILES = {"data_batch_1", "batches.meta", "meta"}


def holds_cifar(folder: Path) -> bool:
    return any((folder / name).is_file() for name in RECORD_FILES | PICKLED_FILES)


def read_cifar(path: Path) -> Found:
    with reading(path, "CIFAR-10 or CIFAR-100"):
        files = _folder_files(path) if path.is_dir() else _archive_files(path)
    if not files.keys() & RECORD_FILES:
        raise InputError(
            f"{path} holds no CIFAR .bin files. Use CIFAR's binary version: its Python version is "
            "a pickle, which could run code. Unpack any other archive first."
        )
    layout = CIFAR10 if files.keys() & {*CIFAR10.train, CIFAR10.test} else CIFAR100
    names = tuple(files.get(layout.names, b"").decode(errors="replace").split())
    return Found(
        {
            "train": _split(files, layout.train, layout, path),
            "test": _split(files, (layout.test,), layout, path),
        },
        classes=names if len(names) == layout.classes else numbered(layout.classes),
    )


def _folder_files(folder: Path) -> dict[str, bytes]:
    paths = [folder / name for name in FILES if (folder / name).is_file()]
    _check_size(sum(path.stat().st_size for path in paths), folder)
    return {path.name: path.read_bytes() for path in paths}


def _archive_files(path: Path) -> dict[str, bytes]:
    """Read the members that we know by name. Nothing is written, so no member's path matters."""
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            check_expansion(member.offset_data + member.size, path)
            _check_size(member.offset_data + member.size, path)
            name = PurePosixPath(member.name).name
            if name in FILES and member.isfile() and (file := archive.extractfile(member)):
                files[name] = file.read()
    return files


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} holds at least {size:,} bytes, past the limit of {MAX_BYTES:,} for CIFAR "
            "files. Unpack any other archive first."
        )


def _split(files: Mapping[str, bytes], names: tuple[str, ...], layout: Layout, path: Path) -> Split:
    width = layout.label_bytes + IMAGE_BYTES
    images, labels = [], []
    for name in names:
        if name not in files:
            raise InputError(f"{path} has no file {name}.")
        if not files[name] or len(files[name]) % width:
            raise InputError(
                f"{name} in {path} is truncated: {len(files[name]):,} bytes are not a whole "
                f"number of records of {width:,}."
            )
        records = np.frombuffer(files[name], np.uint8).reshape(-1, width)
        images.append(records[:, layout.label_bytes :].reshape(-1, *IMAGE))
        labels.append(records[:, layout.label_bytes - 1])
        if labels[-1].max() >= layout.classes:
            raise InputError(
                f"Record {labels[-1].argmax()} of {name} in {path} has the label "
                f"{labels[-1].max()}, but labels must be 0 to {layout.classes - 1}."
            )
    return Split(
        torch.from_numpy(np.concatenate(images)), torch.from_numpy(np.concatenate(labels)).long()
    )
