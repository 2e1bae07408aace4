"""NumPy's files, read a few rows at a time and never unpickled."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch

from margrave.core.errors import InputError
from margrave.data.limits import check_expansion, check_shape
from margrave.data.storage import CHUNK_BYTES, read_rows, reading, store

LONGEST_TEXT_BYTES = 4096


@dataclass(frozen=True)
class Stored:
    """An array on disk: a whole .npy file, or a ``member`` of an .npz file."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return Path(self.member or self.path).stem

    def header(self) -> tuple[tuple[int, ...], np.dtype]:
        with self._opened() as (_, shape, _, dtype):
            return shape, dtype

    def chunks(self) -> Iterator[np.ndarray]:
        with self._opened() as (file, shape, by_column, dtype):
            if not by_column:
                yield from read_rows(file, shape, dtype, self)
                return
            # The first index runs fastest, so a block of rows is a short piece of every column.
            size = (math.prod(shape), dtype.itemsize)
            raw = store(read_rows(file, size, np.dtype(np.uint8), self), size, np.uint8)
        count, width = shape[0], math.prod(shape[1:])
        step = max(1, CHUNK_BYTES // (width * dtype.itemsize))
        for start in range(0, count, step):
            rows = torch.arange(start, min(start + step, count))
            block = raw[(count * torch.arange(width)[:, None] + rows).flatten()]
            yield block.numpy().view(dtype).reshape((len(rows), *shape[1:]), order="F")

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        with reading(self.path, "a NumPy file"), self._file() as (file, size):
            version = np.lib.format.read_magic(file)
            first = version == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if first
                else np.lib.format.read_array_header_2_0
            )
            shape, by_column, dtype = read(file)
            if dtype.kind not in "biufSU" or not 0 < dtype.itemsize <= LONGEST_TEXT_BYTES:
                raise InputError(
                    f"{self} holds values of type {dtype}. Save plain numbers, or short text for "
                    "labels: Python objects are pickles, which could run code."
                )
            check_shape(shape, self)
            if (promised := math.prod(shape) * dtype.itemsize) > size - file.tell():
                raise InputError(
                    f"{self} is truncated: its header promises {promised:,} bytes, but it holds "
                    f"{size - file.tell():,}."
                )
            yield file, shape, by_column, dtype

    @contextmanager
    def _file(self) -> Iterator[tuple[IO[bytes], int]]:
        if self.member is None:
            with self.path.open("rb") as file:
                yield file, self.path.stat().st_size
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                yield member, archive.getinfo(self.member).file_size


def arrays_in(path: Path) -> list[Stored]:
    if path.suffix.lower() == ".npy":
        return [Stored(path)]
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        check_expansion(sum(member.file_size for member in archive.infolist()), path)
        return [Stored(path, name) for name in archive.namelist() if name.endswith(".npy")]
