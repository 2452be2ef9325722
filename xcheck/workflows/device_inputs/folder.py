"""Fills a folder all at once, and never beside files that are not its own."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xcheck.formats.c_arrays import INDEX_NAME
from xcheck.formats.manifest import MANIFEST_NAME, Manifest, is_manifest
from xcheck.importers.frame_files import files_below
from xcheck.records.errors import InputError, some

LIST_NAME = "input_list.txt"
OWN_FILES = (LIST_NAME, MANIFEST_NAME, INDEX_NAME)


@contextmanager
def filling(folder: Path, replace: bool) -> Iterator[Path]:
    """A scratch folder whose contents move into `folder` once the block succeeds."""
    stale, is_new = _earlier_files(folder, replace), not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".xcheck-", dir=folder))
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from None
    try:
        yield scratch
        for file in stale:
            (folder / file).unlink()
        for file in sorted(files_below(scratch), key=lambda file: file == MANIFEST_NAME):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (scratch / file).rename(folder / file)
    finally:
        shutil.rmtree(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _earlier_files(folder: Path, replace: bool) -> list[str]:
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new or empty folder.")
    present = list(files_below(folder))
    links = [path.name for path in folder.rglob("*") if path.is_symlink()]
    own = set()
    if is_manifest(folder / MANIFEST_NAME):
        own = {*OWN_FILES, *(file for frame in Manifest.read(folder / MANIFEST_NAME).frames for file in frame.files)}
    if others := links or [file for file in present if file not in own]:
        raise InputError(
            f"{folder} is not empty, and inputs must not mix with other files or older results: {some(others, 3)}. "
            "Name a new or empty folder."
        )
    if present and not replace:
        raise InputError(f"{folder} already holds inputs. Add --replace, or name a new or empty folder.")
    return present
