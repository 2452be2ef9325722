"""Hashes of what a run reads. They follow content alone, so that a moved or freshly cloned project is unchanged."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xcheck.datasets.hooks import names_code
from xcheck.datasets.sources import FrameSource, open_source
from xcheck.formats.files import absolute, existing, file_hash, replacing
from xcheck.formats.model_files import model_files
from xcheck.records.errors import InputError
from xcheck.records.options import Option, find_option
from xcheck.store.build_cache import BuildCache, digest_of

_DEMO = re.compile(r"demo:([1-9]\d{0,4})")
_CODE_SUFFIXES = (".py", ".sh", ".bash", ".pl", ".js", ".jar", ".so", ".dylib", ".dll", ".exe")
_QUICK_BYTES, _QUICK_FILES = 2**21, 50  # quicker to hash than to remember
_SETTLED_SECONDS = 2  # on a coarse clock, a younger file may change again without a new date


class Contents:
    """Reads each thing once per sweep. Relative paths start from the current folder."""

    def __init__(self, cache: BuildCache) -> None:
        self._folder = cache.folder
        self._known: dict[tuple[str, ...], str] = {}
        self._sources: dict[tuple[str, bool], FrameSource] = {}

    def located(self, data: str) -> str:
        """`demo:N` stands for N drawings for the demo model, which are made once, in the cache."""
        if not (match := _DEMO.fullmatch(data)):
            return data
        from xcheck.samples import drawing

        folder = self._folder / "drawings" / f"{file_hash(Path(drawing.__file__))[:12]}-{match[1]}"
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix="."))
            try:
                drawing.write_images(draft, int(match[1]))
                with contextlib.suppress(OSError):  # another sweep has drawn them meanwhile
                    draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return str(folder)

    def source(self, data: str, preprocess: str | None) -> FrameSource:
        key = (data, names_code(preprocess))
        if key not in self._sources:
            existing(data, "The data")
            self._sources[key] = open_source(data, any_files=key[1])
        return self._sources[key]

    def of_data(self, data: str, preprocess: str | None) -> str:
        key = ("data", data, str(names_code(preprocess)))
        if key not in self._known:
            source = self.source(data, preprocess)
            files = [file for index in range(len(source.names)) for file in source.files(index).values()]
            index = [source.path] if source.path.is_file() else []  # an array, or a list with its labels
            self._known[key] = digest_of([source.names, self._of_files([*index, *files])])
        return self._known[key]

    def of_path(self, path: str, what: str) -> str:
        """A file, a model with its weights, or all that a folder holds."""
        if ("path", path) not in self._known:
            found = existing(path, what)
            files = [file for file in model_files(found) if "__pycache__" not in file.parts]
            names = [file.relative_to(found).as_posix() for file in files] if found.is_dir() else []
            self._known["path", path] = digest_of([names, self._of_files(files)])
        return self._known["path", path]

    def of_hook(self, spec: str | None, what: str) -> str | None:
        file, separator, function = (spec or "").rpartition(".py:")
        return f"{self.of_path(f'{file}.py', what)}:{function}" if separator else spec

    def of_options(self, declared: Sequence[Option], options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, with the hash of each file or program that they name in place of its path."""
        hashed = {key: value for key, value in options.items() if value is not None}
        for key, value in hashed.items():
            option = find_option(declared, key)
            if option is None or not isinstance(value, str):
                continue
            if option.type is Path:  # a folder may be one that the run writes to
                hashed[key] = self.of_path(value, key) if os.path.isfile(value) else os.path.relpath(value)  # noqa: PTH113
            elif option.runs_code:
                hashed[key] = self._of_command(value)
        return hashed

    def _of_command(self, text: str) -> list[str]:
        """Among a command's words only code counts: any other file may be one that it writes."""
        if all(map(os.path.isfile, files := text.split(","))):
            return [self.of_path(file, "The file") for file in files]
        words = re.split(r"""([\s"'=;,]+)""", text)
        return [self.of_path(word, "The program") if _is_code(word) else word for word in words]

    def _of_files(self, files: Sequence[Path]) -> str:
        """Files that no one has touched since an earlier sweep are not read again."""
        try:
            stats = [file.stat() for file in files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore or remove it.") from None
        stamps = digest_of([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in stats])
        memo = self._folder / "hashes" / f"{digest_of([str(absolute(file)) for file in files])[:32]}.txt"
        with contextlib.suppress(OSError, ValueError):
            known_stamps, known = memo.read_text(encoding="ascii").split()
            if known_stamps == stamps:
                return known
        is_settled = all(time.time() - max(stat.st_mtime, stat.st_ctime) > _SETTLED_SECONDS for stat in stats)
        digest = digest_of([[stat.st_size for stat in stats], file_hash(*files)])
        if is_settled and (len(files) > _QUICK_FILES or sum(stat.st_size for stat in stats) > _QUICK_BYTES):
            with contextlib.suppress(OSError, InputError), replacing(memo) as scratch:  # the cache may be read-only
                scratch.write_text(f"{stamps} {digest}", encoding="ascii")
        return digest


def _is_code(word: str) -> bool:
    is_file = os.path.isfile(word)  # noqa: PTH113  (Path.is_file raises on a long name)
    return is_file and (word.lower().endswith(_CODE_SUFFIXES) or os.access(word, os.X_OK))
