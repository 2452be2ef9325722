"""Hashes of what a run reads. They follow content alone, so that a moved or freshly cloned project is unchanged."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xcheck.datasets.hooks import names_code
from xcheck.datasets.sources import FrameSource, open_source
from xcheck.features.build.cache import BuildCache, digest_of
from xcheck.formats.files import existing, file_hash
from xcheck.formats.model_files import model_files, model_suffixes
from xcheck.formats.python_source import check_function, module_files, with_imports
from xcheck.records.errors import InputError
from xcheck.records.experiment import HookRef
from xcheck.records.options import Option, as_list, find_option

_CODE_SUFFIXES = (".py", ".sh", ".bash", ".pl", ".js", ".jar", ".so", ".dylib", ".dll", ".exe")
_DEMO = re.compile(r"demo:([1-9]\d{0,4})")
_WORDS = re.compile(r""""[^"]*"|'[^']*'|[^\s"'=;,&|()]+|.""", re.S)


def program_named(word: str, folder: Path, *, is_module: bool = False) -> Path | None:
    """The program or model that a word of a command line stands for. `is_module`: the word follows -m."""
    if is_module and (files := [*module_files(word, folder), *module_files(f"{word}.__main__", folder)]):
        return files[-1]
    path = folder / word
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
        # Any other file on a command line may be one that it writes.
        read_only = (*_CODE_SUFFIXES, *model_suffixes())
        return path if word.lower().endswith(read_only) or os.access(path, os.X_OK) else None
    found = None if "/" in word else shutil.which(word)
    return Path(found) if found and os.access(found, os.R_OK) else None


class Contents:
    """Reads each thing once. Relative paths start from `folder`."""

    def __init__(self, cache: BuildCache, folder: Path) -> None:
        self._cache, self._folder = cache, folder
        self._known: dict[tuple[str, ...], str] = {}
        self._sources: dict[tuple[str, bool], FrameSource] = {}

    def located(self, data: str) -> str:
        """`demo:N` stands for N drawings for the demo model, which are made once, in the cache."""
        if not (match := _DEMO.fullmatch(data)):
            return data
        from xcheck.samples import drawing

        folder = self._cache.folder / "drawings" / f"{file_hash(Path(drawing.__file__))[:12]}-{match[1]}"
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
            self._sources[key] = open_source(existing(data, "The data", self._folder), any_files=key[1])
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
            found = existing(path, what, self._folder)
            files = [file for file in model_files(found) if "__pycache__" not in file.parts]
            names = [file.relative_to(found).as_posix() for file in files] if found.is_dir() else []
            self._known["path", path] = digest_of([names, self._of_files(files)])
        return self._known["path", path]

    def of_hook(self, spec: str | None, what: str) -> str | None:
        if not (hook := HookRef.parse(spec)):
            if spec and spec.endswith(".py"):
                raise InputError(f"{what} {spec} comes without a function. Write it as {spec}:function.")
            return spec
        file, function = hook
        if ("hook", file, function) not in self._known:
            script = existing(file, what, self._folder)
            self._known["hook", file, function] = f"{self._of_program(script)}:{function}"
            check_function(script, function)
        return self._known["hook", file, function]

    def of_options(self, declared: Sequence[Option], options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, with the hash of each file or program that they name in place of its path."""
        hashed = {key: value for key, value in options.items() if value is not None}
        for key, value in hashed.items():
            option = find_option(declared, key)
            if option is None or not isinstance(value, str):
                continue
            if option.type is Path:  # a folder may be one that the run writes to
                is_file = os.path.isfile(value)  # noqa: PTH113
                hashed[key] = self.of_path(value, key) if is_file else os.path.relpath(value, self._folder)
            elif option.names_files:
                hashed[key] = [[Path(file).name, self.of_path(file, f"The file for {key}")] for file in as_list(value)]
            elif option.runs_code and all(map(os.path.isfile, files := [self._folder / f for f in value.split(",")])):
                hashed[key] = [self._of_program(file) for file in files]
            elif option.runs_code:
                hashed[key] = self._of_command(value, self._folder / (options.get("cwd") or "."))
        return hashed

    def _of_command(self, text: str, folder: Path) -> list[str]:
        """Its words, with a hash for each program. A quoted part may be one path, or a command line of its own."""
        hashed: list[str] = []
        previous = ""
        for word in _WORDS.findall(text):
            is_quoted = len(word) > 1 and word[0] in "\"'"
            program = program_named(word[1:-1] if is_quoted else word, folder, is_module=previous == "-m")
            if program:
                # One binary may act on the name by which it is called.
                hashed += [program.name, self._of_program(program, folder if previous == "-m" else None)]
            elif is_quoted:
                hashed += [word[0], *self._of_command(word[1:-1], folder), word[0]]
            else:
                hashed.append(word)
            previous = word.strip() or previous
        return hashed

    def _of_program(self, file: Path, imports_from: Path | None = None) -> str:
        """A Python script counts with the modules that it imports from beside it."""
        if file.suffix != ".py":
            return self.of_path(str(file), "The program")
        key = ("script", str(file), str(imports_from))
        if key not in self._known:
            self._known[key] = self._of_files(with_imports(file.resolve(), imports_from or file.parent))
        return self._known[key]

    def _of_files(self, files: Sequence[Path]) -> str:
        try:
            sizes = [file.stat().st_size for file in files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Restore or remove it.") from None
        return digest_of([sizes, self._cache.files_hash(list(map(str, files)), lambda: files)])
