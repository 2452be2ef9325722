"""A log file that outlives a failure, so that the error can say where it is."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xcheck.records.errors import XcheckError


@contextmanager
def kept_on_failure(topic: str) -> Iterator[Path]:
    """An empty file for a child's output. An error that leaves the block gains its path; else it is removed."""
    descriptor, name = tempfile.mkstemp(prefix=f"xcheck-{topic}-", suffix=".log")
    os.close(descriptor)
    log, has_failed = Path(name), False
    try:
        yield log
    except XcheckError as error:
        has_failed = True
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(f"Error: {error}", file=file)
        if name not in str(error):
            error.args = (f"{error} The log is {name}.",)
        raise
    finally:
        if not has_failed:
            log.unlink(missing_ok=True)
