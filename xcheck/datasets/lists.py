"""List files: one frame per line, as a path, a path and its label, or `input:=path` for each of several inputs."""

import os
import shlex
import unicodedata
from pathlib import Path

from xcheck.datasets.labels import is_header, named_file
from xcheck.datasets.sources import FileFrames, InputKey
from xcheck.formats.kinds import kind_of
from xcheck.formats.text import guess_separator, read_lines, split_cells
from xcheck.records.errors import InputError, did_you_mean, note

_OPENING_LINES = 20


class ListedFrames(FileFrames):
    has_labels = False  # whether the lines go on to give a label

    @property
    def by_path(self) -> dict[str, str]:
        """Each frame by the absolute path of its first file."""
        return {str(next(iter(self.files(index).values()))): name for index, name in enumerate(self.names)}


def open_list(path: Path) -> ListedFrames:
    lines = read_lines(path)
    if kind := kind_of(path, [line for _, line in lines]):
        raise InputError(
            f"--data {path} looks like {kind}, from which xcheck reads no frames. Give a folder, a .npy or .npz, "
            "or a text file with a path on each line."
        )
    separator = guess_separator([line for _, line in lines])
    folder = _base_folder(path, [line for _, line in lines], separator)
    first_lines: dict[str, int] = {}
    listed: list[dict[InputKey, Path]] = []
    labeled = 0
    for number, line in lines:
        files, has_label = _parse_line(line, separator, folder)
        if not files:
            cells = split_cells(line, separator or "\t")
            is_preamble = not listed and (line.lower().startswith("sep=") or is_header(cells))
            if is_preamble or not cells or line.startswith(("#", "%")):
                continue
            raise _missing(path, folder, number, named_file(line) or cells[0])
        name = _frame_name(next(iter(files.values())), folder)
        if first_lines.setdefault(name, number) != number:
            raise InputError(
                f"{path} names {name} on lines {first_lines[name]} and {number}. Frames are joined by name, "
                "so list each once; --repeat runs them several times."
            )
        listed.append(files)
        labeled += has_label
    frames = ListedFrames(path, folder, list(first_lines), listed)
    frames.has_labels = 0 < labeled == len(listed)
    return frames


def _base_folder(path: Path, lines: list[str], separator: str | None) -> Path:
    """The list's own folder, else the nearest above it that its paths start from, as with `lists/val.txt`."""
    for folder in path.parents:
        if any(_parse_line(line, separator, folder)[0] for line in lines[:_OPENING_LINES]):
            if folder != path.parent:
                note(f"The paths in {path.name} are read from {folder}.")
            return folder
    return path.parent


def _parse_line(line: str, separator: str | None, folder: Path) -> tuple[dict[InputKey, Path], bool]:
    if whole := _find(line.strip().strip('"'), folder):
        return {0: whole}, False
    words = _words(line)
    keyed = [word.rpartition(":=") for word in words]
    found = [_find(file, folder) for _, _, file in keyed]
    if words and all(found):
        return {key or index: file for index, ((key, _, _), file) in enumerate(zip(keyed, found)) if file}, False
    cells = split_cells(line, separator) if separator else []
    for cell in cells:
        if file := _find(cell, folder):
            return {0: file}, len(cells) > 1
    # What follows the first file is a label, unless it is a second input's file that does not exist.
    first = named_file(line) or (words[0] if words else "")
    if (file := _find(first, folder)) and not named_file(line[len(first) :].strip()):
        return {0: file}, True
    return {}, False


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line.replace("\\", "/")) if '"' in line else line.split()
    except ValueError:
        return []


def _find(text: str, folder: Path) -> Path | None:
    portable = text.replace("\\", "/")
    for spelling in dict.fromkeys((text, portable, *(unicodedata.normalize(f, portable) for f in ("NFC", "NFD")))):
        if spelling and os.path.isfile(folder / spelling):  # noqa: PTH113  (Path.is_file raises on a long name)
            return Path(os.path.normpath(folder / spelling))
    return None


def _frame_name(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file, folder)).as_posix()


def _missing(path: Path, folder: Path, number: int, name: str) -> InputError:
    wanted = folder / name.rpartition(":=")[2].replace("\\", "/")[:255]
    if os.path.isfile(wanted):  # noqa: PTH113
        return InputError(f"{path} line {number} names several inputs, and one of their files does not exist. Fix it.")
    neighbors = os.listdir(wanted.parent) if os.path.isdir(wanted.parent) else []  # noqa: PTH112, PTH208
    return InputError(
        f"{path} line {number} names {name[:200]}, which does not exist.{did_you_mean(wanted.name, neighbors)} "
        "A list's paths are relative to the list's own folder."
    )
