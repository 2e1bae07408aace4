"""From bytes to text, for the content of tables and the names of files."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bs4 import UnicodeDammit


def decoded(content: bytes) -> "UnicodeDammit":
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])


def name_of(path: Path | str) -> str:
    """Return a file's name as text that can be stored and shown, whatever bytes it has."""
    name = str(path)
    return name if name.isascii() else decoded(os.fsencode(name)).unicode_markup or name
