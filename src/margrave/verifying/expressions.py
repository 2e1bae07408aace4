"""The S-expressions of a VNN-LIB file, each with its line."""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from margrave.core.errors import InputError

MOST_BYTES = 2**26
MOST_DEPTH = 64
MOST_TOKENS = 4_000_000
_TOKEN = re.compile(r"\n|;[^\n]*|[()]|[^\s();]+")


class Refusal(Exception):
    """What is wrong with a file, and on which line."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


@dataclass(slots=True)
class Form:
    """A list in brackets."""

    line: int
    parts: list["Form | str"]


def read_text(path: Path) -> str:
    """Read a file that may be gzipped, whatever its name."""
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            content = source.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} as a VNN-LIB property: {reason}.") from error
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is past the limit of {MOST_BYTES // 2**20} MiB of text.")
    # Comments may be in any encoding. Elsewhere, a replaced byte is refused as an unknown word.
    return content.decode("utf-8-sig", errors="replace")


def forms(text: str) -> Iterator[Form]:
    """Yield the outermost lists, one at a time."""
    line, opened = 1, list[Form]()
    for count, match in enumerate(_TOKEN.finditer(text.replace("\r\n", "\n").replace("\r", "\n"))):
        token = match[0]
        if count == MOST_TOKENS:
            raise Refusal(line, f"the file is past the limit of {MOST_TOKENS:,} tokens")
        if token == "\n":
            line += 1
        elif token == "(":
            if len(opened) == MOST_DEPTH:
                raise Refusal(line, f"brackets are nested past the limit of {MOST_DEPTH}")
            opened.append(Form(line, []))
        elif token[0] == ";":
            continue
        elif not opened:
            raise Refusal(line, f"{token[:40]!r} stands outside any bracket")
        elif token != ")":
            opened[-1].parts.append(token)
        elif len(opened) > 1:
            opened[-2].parts.append(opened.pop())
        else:
            yield opened.pop()
    if opened:
        raise Refusal(opened[0].line, "this bracket is never closed")
