"""What a script read besides itself, so that a cached build of it is not used once any of that has changed."""

from __future__ import annotations

import hashlib
import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from xcheck.pytorch.patching import is_library, patched

_HASHED_BYTES = 2**20  # a larger file is judged by its size and dates
_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/etc/")
_EXISTENCE_TESTS = (
    *((os.path, name) for name in ("exists", "isfile", "isdir")),
    *((Path, name) for name in ("exists", "is_file", "is_dir")),
)


def stamp_reads(reads: Mapping[str, Iterable[str]]) -> dict[str, dict[str, str]]:
    """The present state of the `paths` and environment `variables` named. Variables are hashed: they may be secret."""
    return {
        "paths": {name: _stamp(Path(name)) for name in reads.get("paths", ())},
        "variables": {name: _hash(ascii(os.environ.get(name)).encode()) for name in reads.get("variables", ())},
    }


@contextmanager
def watching_reads(script_args: Sequence[str]) -> Iterator[dict[str, list[str]]]:
    """The dictionary is filled when the block ends. For a worker only: an audit hook cannot be removed."""
    import torch

    watcher = _Watcher()
    reads: dict[str, list[str]] = {}
    sys.addaudithook(watcher.audit)
    with ExitStack() as patches:
        patches.enter_context(patched(type(os.environ), "__getitem__", watcher.noting_variable))
        for owner, test in _EXISTENCE_TESTS:  # as for a checkpoint that is loaded if it is there
            patches.enter_context(patched(owner, test, watcher.noting_absence))
        # These open their files in native code, which raises no audit event.
        patches.enter_context(patched(torch.jit, "load", watcher.noting_path))
        with suppress(ImportError):
            import safetensors

            patches.enter_context(patched(safetensors, "safe_open", watcher.noting_path))
        yield reads
    watcher.is_on = False
    for word in script_args:
        if Path(path := word.rpartition("=")[2]).is_file():
            watcher.note(path)
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute():
            watcher.note(file)
    # The folders of installed packages stand for the versions of the libraries that the script imports.
    reads.update(paths=[*sorted(watcher.read), *site.getsitepackages()], variables=sorted(watcher.variables))


class _Watcher:
    def __init__(self) -> None:
        self.is_on, self._home = True, Path.cwd()
        self.read: set[str] = set()
        self.variables: set[str] = set()
        self._written: set[str] = set()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.is_on:
            return
        if event == "open":
            self.note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))
        elif event in ("os.listdir", "os.scandir") and "importlib" not in sys._getframe(1).f_code.co_filename:
            self.note(arguments[0] or ".")

    def note(self, path: object, is_written: bool = False) -> None:
        if not isinstance(path, (str, bytes, os.PathLike)):
            return
        name = os.fsdecode(path)
        if not Path(name).is_absolute() and Path.cwd() != self._home:
            name = str(Path.cwd() / name)
        if is_written:
            self._written.add(name)
        elif not (name in self._written or is_library(name) or name.startswith(_NOT_DATA) or "__pycache__" in name):
            self.read.add(name)

    def noting_path(self, original: Any) -> Any:
        def load(*arguments: Any, **keywords: Any) -> Any:
            self.note(arguments[0] if arguments else keywords.get("filename", keywords.get("f")))
            return original(*arguments, **keywords)

        return load

    def noting_absence(self, original: Any) -> Any:
        def test(*arguments: Any, **keywords: Any) -> Any:
            is_there = original(*arguments, **keywords)
            if arguments and not is_there and not is_library(sys._getframe(1).f_code.co_filename):
                self.note(arguments[0])
            return is_there

        return test

    def noting_variable(self, original: Any) -> Any:
        def read(environment: Any, name: Any) -> Any:
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if isinstance(name, str) and not is_library(frame.f_code.co_filename):
                self.variables.add(name)
            return original(environment, name)

        return read


def _stamp(path: Path) -> str:
    try:
        if path.is_dir():
            return _hash(ascii(sorted(set(os.listdir(path)) - {"__pycache__"})).encode())  # noqa: PTH208  (quicker)
        stat = path.stat()
        if path.is_file() and stat.st_size <= _HASHED_BYTES:
            return _hash(path.read_bytes())
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    except (OSError, ValueError):
        return "absent"


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
