"""Label files: `file label` lines, CSV with or without a header, one label per line, or a .npy."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xcheck.datasets.classes import ClassIndex
from xcheck.datasets.sources import FRAME_SUFFIXES
from xcheck.formats.arrays import ArrayFile
from xcheck.formats.text import guess_separator, read_lines, split_cells
from xcheck.records.errors import InputError, did_you_mean

_SUFFIXES = "|".join(re.escape(suffix) for suffix in sorted(FRAME_SUFFIXES | {".wav", ".flac", ".txt"}))
_FILE = re.compile(rf'"([^"]+)"(?=\s|$)|(.+?(?:{_SUFFIXES}))(?=\s|$)', re.IGNORECASE)
_INTEGER = re.compile(r"([-+]?\d{1,9})(?:[.,]0*)?")
_NAME_HEADING = re.compile(r"(file|image|img|frame|sample|path|name|id|index)s?([ _-]?(name|path|id|file))?")
_LABEL_HEADING = re.compile(
    r"(true[ _-]?)?(label|class|target|category|gt|y|ground[ _-]?truth)s?([ _-]?(id|idx|index|name))?"
)
_HEADER_LINES = 10


class Entry(NamedTuple):
    line: int
    frame: str | None  # None where the file gives labels in the frames' order
    label: str


def named_file(line: str) -> str | None:
    """The file name that a line starts with, which may hold spaces."""
    match = _FILE.match(line)
    return (match[1] or match[2]) if match else None


def is_header(cells: Sequence[str]) -> bool:
    words = cells[0].split() if len(cells) == 1 and not _NAME_HEADING.fullmatch(cells[0].lower()) else cells
    return any(pattern.fullmatch(word.lower()) for word in words for pattern in (_NAME_HEADING, _LABEL_HEADING))


def _portable(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/")).removeprefix("./")


@dataclass(frozen=True)
class LabelFile:
    path: Path
    entries: list[Entry]

    @classmethod
    def read(cls, path: Path) -> "LabelFile":
        if path.suffix.lower() == ".npy":
            values = ArrayFile.open(path).whole().squeeze()
            if values.ndim > 1:
                raise InputError(f"--labels {path} has the shape {values.shape}. It needs one class index per frame.")
            entries = [Entry(number, None, str(value)) for number, value in enumerate(values.reshape(-1).tolist(), 1)]
        else:
            entries = _entries(_rows(read_lines(path)))
        if not entries:
            raise InputError(f"--labels {path} holds no labels. Write a line of `file label` for each frame.")
        return cls(path, entries)

    @property
    def frames(self) -> list[str] | None:
        """The frames that it names, in its order."""
        return None if self.entries[0].frame is None else [_portable(entry.frame or "") for entry in self.entries]

    def match(self, frames: Sequence[str], data: object, *, allow_unknown: bool = False) -> dict[str, Entry]:
        """Each frame's entry. A label for no frame is an error, as it usually means a wrong file or a typo."""
        if self.frames is None:
            if len(self.entries) != len(frames):
                raise InputError(
                    f"{self.path} gives {len(self.entries):,} labels without file names, and {data} has "
                    f"{len(frames):,} frames. Give one label per frame, or lines of `file label`."
                )
            return dict(zip(frames, self.entries))
        finder, matched = FrameFinder(frames), dict[str, Entry]()
        for name, entry in zip(self.frames, self.entries):
            frame = finder.find(name)
            if frame is None and not allow_unknown:
                raise InputError(
                    f"{self.path} line {entry.line} names {entry.frame}, which is not in {data}."
                    f"{did_you_mean(name, frames[:20_000]) or ' Remove the line, or add the file.'}"
                )
            if frame is not None and matched.setdefault(frame, entry).label != entry.label:
                raise InputError(
                    f"{self.path} gives {frame} two labels, on lines {matched[frame].line} and {entry.line}. Keep one."
                )
        return matched

    def resolve(self, entries: Mapping[str, Entry], class_names: Sequence[str], count: int | None) -> dict[str, int]:
        """Class indices. `count` is the number of classes, where known."""
        index, known = ClassIndex(class_names), dict[str, int]()
        for entry in entries.values():
            if entry.label and entry.label not in known:
                known[entry.label] = self._class_of(entry, index, class_names, count)
        return {frame: known[entry.label] for frame, entry in entries.items() if entry.label}

    def _class_of(self, entry: Entry, index: ClassIndex, class_names: Sequence[str], count: int | None) -> int:
        where = f"{self.path} line {entry.line} has the label {entry.label[:100]!r}"
        if number := _INTEGER.fullmatch(entry.label):
            if 0 <= int(number[1]) < (max(count, 2) if count else 2**31):
                return int(number[1])
            highest = f" to {count - 1}" if count else " up"
            raise InputError(f"{where}, and the model's classes run from 0{highest}. Check it, and --class-offset.")
        matches = index.matches(entry.label)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{where}, which fits the classes {matches}. Give its index instead.")
        if not class_names:
            raise InputError(f"{where}, which is no class index. Name the classes with --classes FILE.")
        raise InputError(f"{where}, which is not one of the classes.{did_you_mean(entry.label, class_names)}")


class FrameFinder:
    """Finds a frame by its name, a longer path that ends in it, or its unique base name or stem."""

    def __init__(self, frames: Sequence[str]) -> None:
        self._exact = {_portable(frame): frame for frame in frames}
        self._short: dict[str, str] | None = None

    def find(self, name: str) -> str | None:
        parts = name.split("/")
        for first in range(len(parts)):
            if frame := self._exact.get("/".join(parts[first:])):
                return frame
        if self._short is None:
            pairs = [(short, frame) for full, frame in self._exact.items() for short in self._short_forms(full)]
            counts = Counter(short for short, _ in pairs)
            self._short = {short: frame for short, frame in pairs if counts[short] == 1}
        return self._short.get(name)

    @staticmethod
    def _short_forms(name: str) -> set[str]:
        parts = name.split("/")
        tails = {"/".join(parts[first:]) for first in range(len(parts))}
        return tails | {tail.rpartition(".")[0] for tail in tails if "." in parts[-1]}


def _rows(lines: list[tuple[int, str]]) -> list[tuple[int, list[str]]]:
    lines = [(n, line) for n, line in lines if not re.match(r"#\s|#$", line) and line.strip(',;\t |"')]
    texts = [line for _, line in lines]
    separator = guess_separator(texts)
    # In `a.jpg tench, Tinca tinca` the comma belongs to the label.
    spaced = sum(bool(re.match(r" +[^\s,;|]", text[m.end() :])) for text in texts[:200] if (m := _FILE.match(text)))
    if separator and spaced * 2 <= len(texts[:200]):
        return [(number, split_cells(line, separator)) for number, line in lines if not line.lower().startswith("sep=")]
    return [(number, _split_on_spaces(line.strip())) for number, line in lines]


def _split_on_spaces(line: str) -> list[str]:
    if match := _FILE.match(line):
        return [cell for cell in (match[1] or match[2], line[match.end() :].strip().strip('"')) if cell]
    words = line.split()
    if len(words) > 1 and _INTEGER.fullmatch(words[-1]):
        return line.rsplit(None, 1)
    return line.split(None, 1) if words[0].isdecimal() or is_header([line]) else [line]


def _entries(rows: list[tuple[int, list[str]]]) -> list[Entry]:
    rows = [row for row in rows if row[1]]
    if not rows:
        return []
    header, rows = _take_header(rows)
    width = max(len(header), Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0)
    if width == 1:
        return [Entry(number, None, cells[0]) for number, cells in rows]
    headings = [heading.lower() for heading in header]
    with_files = [column for column, cell in enumerate(rows[0][1]) if _FILE.fullmatch(cell)] if rows else []
    with_heading = [column for column, heading in enumerate(headings) if _NAME_HEADING.fullmatch(heading)]
    name_column = (with_files or with_heading or [0])[0]
    labeled = [column for column, heading in enumerate(headings) if _LABEL_HEADING.fullmatch(heading)]
    label_column = (labeled or [column for column in reversed(range(width)) if column != name_column])[0]
    padded = ((number, cells + [""] * width) for number, cells in rows)
    return [Entry(number, cells[name_column], cells[label_column]) for number, cells in padded]


def _take_header(rows: list[tuple[int, list[str]]]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Lines above the data are titles and a header: they hold no file name and no index, where the data does."""

    def is_data(cells: list[str]) -> bool:
        return any(_FILE.fullmatch(cell) or _INTEGER.fullmatch(cell) for cell in cells)

    first = next((position for position, (_, cells) in enumerate(rows[:_HEADER_LINES]) if is_data(cells)), None)
    headers = [position for position, (_, cells) in enumerate(rows[:_HEADER_LINES]) if is_header(cells)]
    if headers and not is_data(rows[headers[0]][1]) and (first is None or len(rows[headers[0]][1]) > 1):
        first = headers[0] + 1 if first is None or first < headers[0] else first
    return (rows[first - 1][1], rows[first:]) if first else ([], rows)
