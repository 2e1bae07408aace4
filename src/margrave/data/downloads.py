"""Downloads that show their progress, and go on where they were cut off."""

import hashlib
from pathlib import Path

import requests
from filelock import FileLock

from margrave.core.progress import note, progress

TIMEOUT_SECONDS = 30
PIECE_BYTES = 2**14
ATTEMPTS = 5
# Far more than any set in the catalogue, so that a faulty server cannot fill the disk.
MAX_BYTES = 2**30


class DownloadError(OSError):
    """The message is the cause."""


def download(address: str, path: Path, md5: str) -> None:
    """Make ``path`` the file with this checksum. Its unfinished part is kept beside it."""
    if _matches(path, md5):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.part")
    # Under torchrun, one process downloads for all.
    with FileLock(path.parent.with_suffix(".lock")):
        if _matches(path, md5):
            return
        for _ in range(2 if part.exists() else 1):  # An older part may be of another file.
            _complete(address, part)
            if _matches(part, md5):
                part.replace(path)
                return
            part.unlink()
    raise DownloadError(f"its checksum is not {md5}")


def _matches(path: Path, md5: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == md5


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _complete(address: str, part: Path) -> None:
    """Try again after a broken connection, for as long as the attempts get somewhere."""
    for attempt in range(1, ATTEMPTS + 1):
        before = _size(part)
        try:
            _append(address, part)
            return
        except (
            requests.ConnectionError,
            requests.Timeout,
            requests.exceptions.ChunkedEncodingError,
        ) as error:
            if not _size(part):
                raise DownloadError("the server cannot be reached") from error
            if _size(part) <= before or attempt == ATTEMPTS:
                raise DownloadError(
                    f"the connection broke after {_size(part):,} bytes. The same command goes on "
                    "from there"
                ) from error


def _append(address: str, part: Path) -> None:
    done = _size(part)
    # A range counts the bytes as they are sent, so they must not be compressed on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(address, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if done and response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            done = 0
        length = response.headers.get("Content-Length", "")
        total = done + int(length) if length.isdigit() else 0
        size = f" ({total / 1e6:,.1f} MB)" if total else ""
        note(f"Downloading {address}{size}" + (f", resuming at byte {done:,}" if done else ""))
        with (
            part.open("ab" if done else "wb") as file,
            progress(f"Downloading {part.stem}", total, done) as advance,
        ):
            for piece in response.iter_content(PIECE_BYTES):
                if max(total, file.tell()) > MAX_BYTES:
                    raise DownloadError(f"it is past the limit of {MAX_BYTES:,} bytes")
                file.write(piece)
                advance(len(piece))
