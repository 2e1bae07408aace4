"""Decoded examples: in memory when they are small, else in a file of the cache."""

import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, cast

import numpy as np
import torch
from platformdirs import user_cache_dir
from torch import Tensor

from margrave.core.errors import InputError, MargraveError
from margrave.core.files import replacing
from margrave.data.disk import rows_in

CACHE_VERSION = 2
# Small beside PyTorch's own memory, and enough for MNIST.
IN_MEMORY_BYTES = 48 * 2**20
IN_MEMORY_WITHOUT_A_CACHE = 2**28
CHUNK_BYTES = 2**22


def cache_folder() -> Path:
    return Path(os.environ.get("MARGRAVE_CACHE") or user_cache_dir("margrave"))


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
    sources: Sequence[Path] = (),
    part: str = "",
) -> Tensor:
    """Join chunks of rows into one tensor. A cached tensor is found without drawing any chunk.

    ``part`` says what is read from the files ``sources``, and how. With no sources, a large
    tensor lies in a temporary file.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    folder = cache_folder() / "decoded"
    if size <= IN_MEMORY_BYTES or (size <= IN_MEMORY_WITHOUT_A_CACHE and not _can_write(folder)):
        array, filled = np.empty(shape, dtype), 0
        for chunk in chunks:
            array[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return torch.from_numpy(array)
    pieces = (np.ascontiguousarray(chunk, dtype) for chunk in chunks)
    name = _cache_name(sources, (tuple(shape), dtype.__name__, part))
    with keeping("a cache", folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = _cached(folder / name, pieces, size) if sources else _temporary(folder, pieces, size)
        return rows_in(file, shape, dtype)


@contextmanager
def keeping(what: str, folder: Path) -> Iterator[None]:
    """Turn a failure to write to the cache into an error that says how to move it."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep {what} in {folder}: {error.strerror or error}. "
            "Set MARGRAVE_CACHE to another folder."
        ) from error


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _cache_name(sources: Sequence[Path], layout: object) -> str:
    """Name an entry after what it holds, and then after the state of those files."""
    subject, state = hashlib.sha256(ascii(layout).encode()), hashlib.sha256()
    for source in sources:
        status = source.stat()
        subject.update(ascii(str(source.absolute())).encode())
        # Copying and unpacking can restore a file's size and its time of modification. No
        # program can set back its time of change.
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        state.update(repr(stamp).encode())
    return f"v{CACHE_VERSION}-{subject.hexdigest()[:24]}-{state.hexdigest()[:24]}.bin"


def _cached(path: Path, chunks: Iterable[np.ndarray], size: int) -> BinaryIO:
    from filelock import FileLock

    def is_whole() -> bool:
        return path.is_file() and path.stat().st_size == size

    subject = path.name.rpartition("-")[0]
    if not is_whole():
        with FileLock(path.with_name(f"{subject}.lock")):  # Under torchrun, one decodes for all.
            if not is_whole():
                for stale in path.parent.glob(f"*{subject}-*.bin"):
                    with suppress(OSError):
                        stale.unlink()
                with replacing(path) as scratch, scratch.open("wb") as file:
                    _write(file, chunks, size, path.parent)
    return path.open("rb")


def _temporary(folder: Path, chunks: Iterable[np.ndarray], size: int) -> BinaryIO:
    # The system's own temporary folder often lies in memory.
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
        _write(file, chunks, size, folder)
        on_failure.pop_all()
    return cast(BinaryIO, file)


def _write(file: IO[bytes], chunks: Iterable[np.ndarray], size: int, folder: Path) -> None:
    if size > shutil.disk_usage(folder).free:
        raise InputError(
            f"The decoded data need {size / 1e9:,.1f} GB, more than is free in {folder}. "
            "Set MARGRAVE_CACHE to another folder."
        )
    for chunk in chunks:
        file.write(chunk.data)
    file.flush()
