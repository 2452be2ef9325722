"""TOML files as people save them."""

import tomllib
from pathlib import Path
from typing import Any

from xcheck.formats.text import read_text
from xcheck.records.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be read. Flatten it.") from None
    except ValueError as error:
        cure = "Fix that line."
        if any(quote in text for quote in "\u201c\u201d\u2018\u2019"):
            cure = "It holds curly quotes; use straight ones."
        elif "\\" in text and ("escape" in str(error).lower() or "hex" in str(error).lower()):
            cure = "Write a Windows path with forward slashes, or in 'single quotes'."
        raise InputError(f"{path} is not valid TOML: {error}. {cure}") from None
