"""Class names: reading them, lining them up with a model's outputs, and finding a class by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from xcheck.formats.text import read_lines
from xcheck.records.errors import InputError

_NUMBERED = re.compile(r"(\d{1,7})\s*[\s:,;]\s*(.+)")
_HEADER = re.compile(r"((id|index|number)\W+)?(class|label|category|name)(es|s)?([ _]?names?)?", re.IGNORECASE)


def read_class_names(path: Path) -> list[str]:
    """One name per line, or `N name` on every line. The first line stays even if it may be a header."""
    lines = [line.strip().rstrip(",;") for _, line in read_lines(path)]
    lines = [line for line in lines if line]
    if not lines:
        raise InputError(f"--classes {path} is empty. It needs one class name per line.")
    numbered = [_NUMBERED.fullmatch(line) for line in lines[bool(_HEADER.fullmatch(lines[0])) :]]
    by_number = {int(match[1]): _unquote(match[2]) for match in numbered if match}
    if len(by_number) == len(numbered) > 1 and min(by_number) in (0, 1):
        # Numbers from 1 may count lines or classes; the model's width tells, unless there are gaps.
        first = 1 if sorted(by_number) == list(range(1, len(by_number) + 1)) else 0
        return [by_number.get(number, str(number)) for number in range(first, max(by_number) + 1)]
    return [_unquote(line) for line in lines]


def _unquote(text: str) -> str:
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def align_class_names(names: Sequence[str], width: int | None, offset: int, source: object) -> tuple[str, ...]:
    """Names by class. The file may list every output, the background too, or only the classes."""
    if width is None or width == 1:
        return tuple(names)
    if _HEADER.fullmatch(names[0]) and len(names) - 1 in (width, width - offset):
        names = names[1:]
    if len(names) in (width, width - offset):
        return tuple(names[len(names) - (width - offset) :])
    extra = width - len(names)
    cure = "If output 0 is a background class, add --class-offset 1." if extra == 1 else "Use this model's own list."
    raise InputError(f"{source} names {len(names):,} classes, and the model has {width:,} outputs. {cure}")


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


class ClassIndex:
    """Finds a class by its whole name, else by its WordNet id or one of its comma-separated synonyms."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact, self._whole, self._partial = (defaultdict[str, set[int]](set) for _ in range(3))
        for index, name in enumerate(names):
            self._exact[name].add(index)
            self._whole[_fold(name)].add(index)
            synset = re.fullmatch(r"(n\d{8})\s+(.*)", name)
            parts = [*synset.groups(), *synset[2].split(",")] if synset else name.split(",")
            for part in parts:
                self._partial[_fold(part)].add(index)

    def matches(self, name: str) -> list[int]:
        return sorted(self._exact.get(name) or self._whole.get(_fold(name)) or self._partial.get(_fold(name)) or ())


def labels_from_folders(
    frames: Sequence[str], class_names: Sequence[str], class_count: int | None
) -> tuple[dict[str, int], tuple[str, ...]] | None:
    """Labels and class names, if the first level of folders can only be the model's classes."""
    if not all("/" in frame for frame in frames):
        return None
    folders = sorted({frame.partition("/")[0] for frame in frames})
    index = ClassIndex(class_names)
    if class_names and all(len(index.matches(folder)) == 1 for folder in folders):
        classes = {folder: index.matches(folder)[0] for folder in folders}
    elif len(folders) > 1 and all(folder.isdecimal() and int(folder) < (class_count or 0) for folder in folders):
        classes = {folder: int(folder) for folder in folders}
    elif not class_names and len(folders) == class_count > 1:
        classes, class_names = {folder: number for number, folder in enumerate(folders)}, folders
    else:
        return None
    return {frame: classes[frame.partition("/")[0]] for frame in frames}, tuple(class_names)
