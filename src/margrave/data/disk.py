"""Decoded examples in a file, read without holding them in memory."""

import math
import sys
import warnings
import weakref
from collections.abc import Sequence
from threading import Lock
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from torch import Tensor

from margrave.core.errors import MargraveError


def rows_in(file: BinaryIO, shape: Sequence[int], dtype: type[np.generic]) -> Tensor:
    """Map an open file of rows, and take it over.

    A mapping counts against a limit on the address space (``ulimit -v``), so under one the rows
    are read on demand instead.
    """
    if has_address_limit():
        return cast(Tensor, DiskRows(file, shape, dtype))
    with file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.memmap(file, dtype, "r", shape=tuple(shape)))


def has_address_limit() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


class DiskRows:
    """Stands in for a tensor of examples as far as a split needs: indexing reads those rows."""

    device = torch.device("cpu")

    def __init__(self, file: BinaryIO, shape: Sequence[int], dtype: type[np.generic]) -> None:
        self.shape = torch.Size(shape)
        self.dtype = torch.from_numpy(np.empty(0, dtype)).dtype
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self._file, self._numpy_type, self._lock = file, dtype, Lock()
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Tensor | slice) -> Tensor:
        if isinstance(indices, slice):
            wanted = np.arange(*indices.indices(len(self)))
        else:
            wanted = np.array(indices.tolist(), np.int64)
        rows = np.empty((wanted.size, *self.shape[1:]), self._numpy_type)
        flat, row_bytes = wanted.reshape(-1), self.nbytes // len(self)
        # Neighbouring rows are read together.
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
        with self._lock:
            for start, run in zip(starts, np.split(rows, starts[1:]), strict=False):
                self._file.seek(int(flat[start]) * row_bytes)
                if self._file.readinto(run.data) != run.nbytes:  # type: ignore[attr-defined]
                    raise MargraveError("The cache of decoded data was cut short. Try again.")
        return torch.from_numpy(rows.reshape(*wanted.shape, *self.shape[1:]))

    def index_select(self, axis: int, indices: Tensor) -> Tensor:
        assert axis == 0
        return self[indices]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, *_: Any) -> "DiskRows":
        """Stay on disk: whoever draws a batch moves it."""
        return self
