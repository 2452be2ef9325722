"""Opens a bundle for `merge`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xcheck.formats.bundle_file import RECORDS, extract_records


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The bundle's repo, as a temporary file. Raises InputError unless the whole bundle is sound."""
    with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
        records = Path(folder) / RECORDS
        extract_records(path, records)
        yield records
