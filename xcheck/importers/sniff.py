"""A look at the start of a file, for detection."""

from pathlib import Path

from xcheck.formats.files import open_binary
from xcheck.formats.text import open_text

_HEAD = 2**16
_BINARY_CHECK = 1024


def head_bytes(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with open_binary(path) as file:
        return file.read(_HEAD)


def head_text(path: Path, length: int = _HEAD) -> str:
    """Without leading blanks. Empty for a folder or a binary file."""
    if not path.is_file():
        return ""
    with open_text(path) as text:
        start = text.read(_BINARY_CHECK)
        return "" if "\0" in start else (start + text.read(length - len(start))).lstrip()
