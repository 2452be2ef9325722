"""Finds the files that a command line will run."""

import os
import shutil
from pathlib import Path

from xcheck.formats.python_source import module_files

# Code, and models: any other file on a command line may be one that it writes.
_READ_ONLY_SUFFIXES = (
    *(".py", ".sh", ".bash", ".pl", ".js", ".jar", ".so", ".dylib", ".dll", ".exe"),
    *(".onnx", ".tflite", ".pte"),
)


def program_named(word: str, folder: Path, *, is_module: bool = False) -> Path | None:
    """The program or model that a word of a command line stands for. `is_module`: the word follows -m."""
    if is_module and (files := [*module_files(word, folder), *module_files(f"{word}.__main__", folder)]):
        return files[-1]
    path = folder / word
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long name)
        return path if word.lower().endswith(_READ_ONLY_SUFFIXES) or os.access(path, os.X_OK) else None
    found = None if "/" in word else shutil.which(word)
    return Path(found) if found and os.access(found, os.R_OK) else None
