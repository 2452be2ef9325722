"""Drops the banners that native libraries write straight to standard error, which would tear a progress bar."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_redirecting = threading.RLock()


@contextmanager
def quiet_native_log() -> Iterator[None]:
    """Hold back what is written to file descriptor 2, then pass on all but the INFO lines."""
    with _redirecting, tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            os.write(2, b"".join(line for line in held if not line.startswith((b"INFO:", b"VERBOSE:"))))
