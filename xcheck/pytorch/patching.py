"""Small tools for watching a script from the outside."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LIBRARIES = (
    *(f"{prefix}/lib/python" for prefix in (sys.prefix, sys.base_prefix)),
    f"{Path(__file__).parents[1]}/",
    "<",
)


def is_library(file: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to xcheck, rather than to the user."""
    return file.startswith(_LIBRARIES) or "/site-packages" in file or "/dist-packages" in file


@contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace an attribute with `wrap(attribute)` for the block."""
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
