"""A bundle: a zip whose manifest lists each of its other files, with a size and a checksum."""

import hashlib
import io
import json
import re
import shutil
import stat
import time
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from xcheck.formats.files import open_binary
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_ARCHIVE_BYTES, MAX_LINE_LENGTH

FORMAT, VERSION = "xcheck-bundle", 1
MANIFEST, RECORDS = "manifest.json", "records.db"
_BLOCK = 2**20
_ESCAPING = re.compile(r"^/|^[A-Za-z]:|\\|\0|(^|/)\.\.(/|$)")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RecursionError, OverflowError)

FileKind = Literal["report", "records", "policy", "input", "output", "model", "guide"]


@dataclass(frozen=True)
class PackedFile:
    name: str  # its path in the zip
    kind: FileKind
    bytes: int
    sha256: str


class BundleWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.files: list[PackedFile] = []

    def add(self, name: str, kind: FileKind, content: bytes | Path) -> None:
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        if size + sum(file.bytes for file in self.files) > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"With {name}, the bundle would pass the limit of {MAX_ARCHIVE_BYTES:,} bytes. "
                "Record fewer frames with --limit, or leave the model out."
            )
        entry = zipfile.ZipInfo(name, time.localtime()[:6])
        entry.external_attr, entry.file_size = (stat.S_IFREG | 0o644) << 16, size
        entry.compress_type = zipfile.ZIP_DEFLATED
        source = io.BytesIO(content) if isinstance(content, bytes) else open_binary(content)
        with source, self._archive.open(entry, "w") as target:
            self.files.append(PackedFile(name, kind, size, _copy(source, target)))

    def finish(self, facts: Mapping[str, Any]) -> None:
        files = {file.name: {"bytes": file.bytes, "sha256": file.sha256} for file in self.files}
        manifest = {"format": FORMAT, "version": VERSION, **facts, "files": files}
        self.add(MANIFEST, "guide", json.dumps(manifest, indent=2, allow_nan=False).encode())


def is_bundle(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {MANIFEST, RECORDS} <= set(archive.namelist())
    except _DAMAGE:
        return False


def extract_records(path: Path, target: Path) -> None:
    """Checks the whole bundle, and writes its repo to `target`. No other file of it reaches the disk."""
    try:
        with open_binary(path) as file, zipfile.ZipFile(file) as archive:
            entries = _safe_entries(path, archive)
            listed = _listed_files(path, archive, entries)
            _check_records(path, archive, entries[RECORDS].file_size, target.parent)
            with target.open("wb") as records:
                for name, checksum in listed.items():
                    with archive.open(entries[name]) as source:
                        if _copy(source, records if name == RECORDS else None) != checksum:
                            raise _damaged(path, f"{name} fails its checksum")
    except (*_DAMAGE, OSError) as error:
        raise _damaged(path, str(error) or "it ends early") from None


def _safe_entries(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    entries = {}
    for entry in archive.infolist():
        name = entry.orig_filename
        if _ESCAPING.search(name) or stat.S_ISLNK(entry.external_attr >> 16):
            raise InputError(f"{path} was refused: its entry {name[:200]} points outside it. Ask for a new bundle.")
        if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{path} is encrypted or was packed anew. Ask for the zip as `xcheck bundle` wrote it.")
        if name in entries:
            raise _damaged(path, f"it holds {name[:200]} twice")
        if not name.endswith("/"):
            entries[name] = entry
    if (size := sum(entry.file_size for entry in entries.values())) > MAX_ARCHIVE_BYTES:
        raise InputError(
            f"{path} would unpack to {size:,} bytes, over the limit of {MAX_ARCHIVE_BYTES:,}. Ask for a smaller bundle."
        )
    return entries


def _listed_files(path: Path, archive: zipfile.ZipFile, entries: Mapping[str, zipfile.ZipInfo]) -> dict[str, object]:
    """Each file's checksum, once names and sizes are known to match the manifest."""
    is_readable = MANIFEST in entries and entries[MANIFEST].file_size <= MAX_LINE_LENGTH
    manifest = json.loads(archive.read(MANIFEST)) if is_readable else None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(
            f"{path} is a zip, but no xcheck bundle: it lacks a bundle's {MANIFEST}. "
            "Unpack it, then merge a repo in it, or read results with `xcheck import`."
        )
    version, files = manifest.get("version"), manifest.get("files")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than this xcheck reads ({VERSION}). Upgrade xcheck."
        )
    if version != VERSION or not isinstance(files, dict) or not all(isinstance(f, dict) for f in files.values()):
        raise _damaged(path, "its manifest is malformed")
    for name in (RECORDS, *files, *(name for name in entries if name != MANIFEST)):
        if name not in entries or name not in files:
            raise _damaged(path, f"{name[:200]} is {'not in its manifest' if name in entries else 'missing'}")
        if files[name].get("bytes") != entries[name].file_size:
            raise _damaged(path, f"the size of {name[:200]} is not that in its manifest")
    return {name: facts.get("sha256") for name, facts in files.items()}


def _check_records(path: Path, archive: zipfile.ZipFile, size: int, folder: Path) -> None:
    """SQLite's header gives the file's length, so gigabytes of something else are refused before they are unpacked."""
    with archive.open(RECORDS) as records:
        header = records.read(32)
    if (
        not header.startswith(b"SQLite format 3\0")
        or int.from_bytes(header[16:18]) * int.from_bytes(header[28:]) != size
    ):
        raise _damaged(path, f"{RECORDS} is no whole repo")
    if size > shutil.disk_usage(folder).free:
        raise InputError(f"{path} needs {size:,} bytes in {folder.parent}. Free some space, or set TMPDIR elsewhere.")


def _copy(source: IO[bytes], target: IO[bytes] | None) -> str:
    digest = hashlib.sha256()
    while block := source.read(_BLOCK):
        digest.update(block)
        if target:
            target.write(block)
    return digest.hexdigest()


def _damaged(path: Path, what: str) -> InputError:
    return InputError(f"The bundle {path} is damaged: {what}. Nothing of it was merged; get a sound copy.")
