"""The build cache: a folder of finished builds per key. A build enters whole, by a rename, and never changes."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xcheck.formats.files import absolute, file_hash, replacing
from xcheck.formats.model_files import model_files
from xcheck.records.errors import InputError
from xcheck.records.experiment import PathLike

ENTRY, LOG = "entry.json", "build.log"
_SMALL_BYTES = 2**21  # quicker to hash than to remember
_SETTLED_SECONDS = 2  # on a coarse clock, a younger file may change again without a new date


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class BuildCache:
    def __init__(self, folder: PathLike | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xcheck"
        self.folder = absolute(folder or os.environ.get("XCHECK_CACHE") or default)

    def entries(self, key: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The model and the record of each intact build under a key, newest first."""
        for file in sorted((self.folder / key).glob(f"*/{ENTRY}"), reverse=True):
            try:
                entry = json.loads(file.read_bytes())
                model = file.with_name(entry["files"][0])
                is_whole = all(file.with_name(name).is_file() for name in entry["files"])
                is_intact = is_whole and self.model_hash(model) == entry["model_hash"]
            except (OSError, ValueError, LookupError, TypeError):
                continue
            if is_intact:
                yield model, entry

    @contextmanager
    def building(self, key: str) -> Iterator[Path]:
        """An empty folder to build in. Another process that wants the same key waits, and can then use the result."""
        scratch = self.folder / f".{key}.{os.urandom(4).hex()}"
        with contextlib.ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                if held.enter_context(locked(self.folder / f".{key}-lock")):
                    for abandoned in self.folder.glob(f".{key}.*"):
                        shutil.rmtree(abandoned, ignore_errors=True)
                scratch.mkdir()
            except OSError as error:
                raise InputError(
                    f"Cannot write to the build cache {self.folder}: {error.strerror}. Name another with --cache-dir."
                ) from None
            held.callback(shutil.rmtree, scratch, ignore_errors=True)
            yield scratch

    def publish(self, key: str, result: Path, entry: Mapping[str, Any]) -> Path:
        """Move a finished folder into the cache, and return its model."""
        (result / ENTRY).write_text(json.dumps(entry, indent=2), encoding="utf-8")
        (self.folder / key).mkdir(exist_ok=True)
        return result.rename(self.folder / key / f"{time.time_ns():x}") / str(entry["files"][0])

    def model_hash(self, model: Path) -> str:
        """The hash that experiments record. A large model is read again only once one of its files has been touched."""
        memo = self.folder / "hashes" / f"{digest_of(str(model))[:32]}.json"
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            known = json.loads(memo.read_bytes())
            if known["stamps"] == _stamps([Path(name) for name in known["stamps"]]):
                return str(known["hash"])
        files = model_files(model)
        stamps = _stamps(files)
        is_settled = all(time.time() - file.stat().st_mtime > _SETTLED_SECONDS for file in files)
        digest = file_hash(*files)
        if is_settled and sum(stamp[0] for stamp in stamps.values()) > _SMALL_BYTES:
            with contextlib.suppress(OSError, InputError), replacing(memo) as scratch:  # the cache may be read-only
                scratch.write_text(json.dumps({"stamps": stamps, "hash": digest}), encoding="utf-8")
        return digest


def _stamps(files: Sequence[Path]) -> dict[str, list[int]]:
    stats = {str(file): file.stat() for file in files}
    return {name: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino] for name, stat in stats.items()}


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """False where the system has no locks: the work may then be done twice, which is slower but as safe."""
    while True:
        with path.open("ab") as file:
            try:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            except (ImportError, OSError):
                break
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                is_current = False
            if is_current:  # else its last holder has removed it
                try:
                    yield True
                finally:
                    path.unlink(missing_ok=True)
                return
    yield False
