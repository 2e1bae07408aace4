"""Files that are either whole or absent, and that carry a format version."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from margrave.core.errors import InputError, MargraveError

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of ``path`` only if the block succeeds."""
    # The name's end only, so that the longest name a folder takes still has a scratch name.
    scratch = path.parent / f".partial-{os.getpid()}-{path.name[-50:]}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise MargraveError(
            f"Cannot write {path}: {error.strerror or error}. What was stored before is unchanged."
        ) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        # A file name that is not valid UTF-8 reaches us with lone surrogates.
        scratch.write_text(text, encoding="utf-8", errors="replace")


def to_json(record: Any, *, indent: int | None = None) -> str:
    """Encode strict JSON: a non-finite number becomes the text that ``float`` reads back."""
    return json.dumps(_finite(record), indent=indent, allow_nan=False)


def write_json(path: Path, record: Mapping[str, Any], *, indent: int | None = None) -> None:
    write_text(path, to_json(record, indent=indent) + "\n")


def read_json(path: Path, *, version: int) -> dict[str, Any]:
    """Read a JSON object whose "version" is at most ``version``."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if not isinstance(record, dict):
        raise InputError(f"{path} is damaged: it does not hold a JSON object.")
    check_version(record.get("version"), version, path)
    return record


def check_version(found: object, newest: int, source: object) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{source} needs a whole number as its format version, not {found!r}.")
    if found > newest:
        raise InputError(
            f"{source} has format version {found}, but this margrave reads up to {newest}. "
            "Upgrade margrave."
        )


def write_tensors(
    path: Path, tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str] | None = None
) -> None:
    from safetensors.torch import save  # It loads torch, which text files do not need.

    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(save(copies, dict(metadata or {})))


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    try:
        with _as_utf8(path) as name, safe_open(name, "pt") as file:
            keys = file.keys()
            return {key: file.get_tensor(key).clone() for key in keys}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing or is not a whole safetensors file: {error}"
        ) from error


@contextmanager
def _as_utf8(path: Path) -> Iterator[str]:
    """Yield a name for a file that safetensors takes. Only Unix has paths that are not UTF-8."""
    if str(path).encode(errors="replace").decode() == str(path):
        yield str(path)
    else:
        with path.open("rb") as file:
            yield f"/dev/fd/{file.fileno()}"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
