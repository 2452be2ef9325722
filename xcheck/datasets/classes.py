"""Class names: reading them, lining them up with a model's outputs, and finding a class by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from xcheck.formats.json_stream import read_json
from xcheck.formats.text import guess_separator, read_lines, split_cells
from xcheck.records.errors import InputError

_NUMBERED = (
    re.compile(r'"?(?P<number>\d{1,7})(\.0)?"?\s*[\s:,;|]\s*(?P<name>.+)'),
    re.compile(r'(?P<name>.+)[\t,;|] ?"?(?P<number>\d{1,7})"?'),
)
_HEADER_LINES = 10
_NUMBER_HEADING = r"((class|label)[ _]?)?(id|idx|index|number)"
_HEADER = re.compile(
    rf'\W?({_NUMBER_HEADING}\W+)?(class|label|category|name)(es|s)?([ _]?names?)?(\W+{_NUMBER_HEADING})?"?',
    re.IGNORECASE,
)


def read_class_names(path: Path) -> list[str]:
    """One name per line, with or without its number, or JSON. The first line stays even if it may be a header."""
    lines = [line.strip().rstrip(",;") for _, line in read_lines(path)]
    lines = [line for line in lines if line and not re.match(r"#\s+\w", line)]
    if not lines:
        raise InputError(f"--classes {path} is empty. It needs one class name per line.")
    if path.suffix.lower() == ".json":
        lines = _json_lines(path)
    elif lines[0].startswith("{") and lines[-1].endswith("}"):  # a dict, as Python prints it
        lines = "\n".join(lines)[1:-1].strip().split("\n")
    by_number = _by_number(_headed_columns(lines) or lines[bool(_HEADER.fullmatch(lines[0])) :])
    if by_number and min(by_number) in (0, 1):
        # Numbers from 1 may count lines or classes; the model's width tells, unless there are gaps.
        first = 1 if sorted(by_number) == list(range(1, len(by_number) + 1)) else 0
        return [by_number.get(number, str(number)) for number in range(first, max(by_number) + 1)]
    return [_unquote(line) for line in lines]


def _headed_columns(lines: Sequence[str]) -> list[str]:
    """The number and the name from each row of a table, which may have titles above it and other columns."""
    separator = guess_separator(lines) or ","
    for position, line in enumerate(lines[:_HEADER_LINES]):
        headings = split_cells(line, separator)
        numbers = [column for column, text in enumerate(headings) if re.fullmatch(_NUMBER_HEADING, text.lower())]
        names = [column for column, text in enumerate(headings) if column not in numbers and _HEADER.fullmatch(text)]
        if numbers and names:
            rows = (split_cells(row, separator) + [""] * len(headings) for row in lines[position + 1 :])
            return [f"{cells[numbers[0]]}\t{cells[names[0]]}" for cells in rows]
    return []


def _by_number(lines: Sequence[str]) -> dict[int, str]:
    for pattern in _NUMBERED:
        found = {int(match["number"]): _unquote(match["name"]) for match in map(pattern.fullmatch, lines) if match}
        if len(found) == len(lines) > 1:
            return found
    return {}


def _json_lines(path: Path) -> list[str]:
    """A list of names, or names by index or indices by name. Keras gives each as its WordNet id and name."""
    document = read_json(path)
    document = document.get("id2label", document) if isinstance(document, dict) else document
    if isinstance(document, dict) and all(isinstance(value, int) for value in document.values()):
        document = {str(index): name for name, index in document.items()}
    pairs = (
        document.items() if isinstance(document, dict) else enumerate(document) if isinstance(document, list) else ()
    )
    names = {str(key): " ".join(map(str, name)) if isinstance(name, list) else name for key, name in pairs}
    if not names or not all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
        raise InputError(f'--classes {path} is neither a list of names nor {{"0": "name", ...}}. Write it as one.')
    return [f"{key}\t{' '.join(name.split()) or key}" for key, name in names.items()]


def _unquote(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace('""', '"') if is_quoted else text


def align_class_names(names: Sequence[str], width: int | None, offset: int, source: object) -> tuple[str, ...]:
    """Names by class. The file may list every output, the background too, or only the classes."""
    if width is None or width == 1:
        return tuple(names)
    if _HEADER.fullmatch(names[0]) and len(names) - 1 in (width, width - offset):
        names = names[1:]
    if len(names) in (width, width - offset):
        return tuple(names[len(names) - (width - offset) :])
    extra = width - len(names)
    cure = "If output 0 is a background class, add --class-offset 1." if extra == 1 else "List its own, one per line."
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
    elif not class_names and 1 < len(folders) == class_count:
        classes, class_names = {folder: number for number, folder in enumerate(folders)}, folders
    else:
        return None
    return {frame: classes[frame.partition("/")[0]] for frame in frames}, tuple(class_names)
