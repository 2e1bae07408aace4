"""NumPy's files, read a few rows at a time and never unpickled."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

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
        with reading(self.path, "a NumPy file"), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            size = self.path.stat().st_size
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(self.member))
                size = archive.getinfo(self.member).file_size
            is_first = read_magic(file) == (1, 0)
            read_header = read_array_header_1_0 if is_first else read_array_header_2_0
            shape, by_column, dtype = read_header(file)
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


def arrays_in(path: Path) -> list[Stored]:
    if path.suffix.lower() == ".npy":
        return [Stored(path)]
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        check_expansion(sum(member.file_size for member in archive.infolist()), path)
        return [Stored(path, name) for name in archive.namelist() if name.endswith(".npy")]
