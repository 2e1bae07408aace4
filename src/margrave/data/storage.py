"""Decoded examples: in memory when they are small, else in a cache file that is mapped."""

import hashlib
import math
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from margrave.core.errors import InputError, MargraveError
from margrave.core.files import replacing

CACHE_VERSION = 1
IN_MEMORY_BYTES = 2**28
CHUNK_BYTES = 2**22


def cache_folder() -> Path:
    if chosen := os.environ.get("MARGRAVE_CACHE"):
        return Path(chosen)
    import pooch

    return Path(pooch.os_cache("margrave"))


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a decoder raises on a damaged file into an error that names the file."""
    try:
        yield
    except MargraveError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"Cannot read {path} as {what}: {reason.strip().rstrip('.')}.") from error


def read_rows(
    file: IO[bytes], shape: Sequence[int], dtype: np.dtype, source: object
) -> Iterator[np.ndarray]:
    """Yield the next ``shape[0]`` rows of an open file, a few megabytes at a time."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    step = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, shape[0], step):
        wanted = min(step, shape[0] - start) * row_bytes
        chunk = file.read(wanted)
        if len(chunk) < wanted:
            raise InputError(
                f"{source} is truncated: its header promises {shape[0]:,} examples, but it holds "
                f"{start + len(chunk) // row_bytes:,}."
            )
        yield np.frombuffer(chunk, dtype).reshape(-1, *shape[1:])


def store(
    chunks: Iterable[np.ndarray],
    shape: Sequence[int],
    dtype: type[np.generic],
    sources: Sequence[Path],
    part: str = "",
) -> Tensor:
    """Join chunks of rows into one tensor. A cached tensor is found without drawing any chunk.

    The cache is named after the paths, sizes and times of ``sources``, and ``part`` of them.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        array, filled = np.empty(shape, dtype), 0
        for chunk in chunks:
            array[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return torch.from_numpy(array)
    path = cache_folder() / "decoded" / _cache_name(sources, (tuple(shape), dtype.__name__, part))
    _fill_cache(path, (np.ascontiguousarray(chunk, dtype) for chunk in chunks), size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.memmap(path, dtype, "r", shape=tuple(shape)))


def _cache_name(sources: Sequence[Path], layout: object) -> str:
    digest = hashlib.sha256(repr(layout).encode())
    for source in sources:
        status = source.stat()
        digest.update(repr((str(source), status.st_size, status.st_mtime_ns)).encode())
    return f"v{CACHE_VERSION}-{digest.hexdigest()[:32]}.bin"


def _fill_cache(path: Path, chunks: Iterable[np.ndarray], size: int) -> None:
    from filelock import FileLock

    def is_whole() -> bool:
        return path.is_file() and path.stat().st_size == size

    if is_whole():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # Under torchrun, one process decodes for all.
            if is_whole():
                return
            if size > shutil.disk_usage(path.parent).free:
                raise OSError(f"the decoded data need {size / 1e9:,.1f} GB, more than is free")
            with replacing(path) as scratch, scratch.open("wb") as file:
                for chunk in chunks:
                    file.write(chunk.data)
    except OSError as error:
        raise InputError(
            f"Cannot keep a cache in {path.parent}: {error.strerror or error}. "
            "Set MARGRAVE_CACHE to another folder."
        ) from error
