"""Label files: `file label` lines, CSV with or without a header, one label per line, JSON, or a .npy."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from xcheck.datasets.classes import ClassIndex
from xcheck.formats.arrays import ArrayFile
from xcheck.formats.json_stream import read_json
from xcheck.formats.kinds import FRAME_SUFFIXES, coco_kind, kind_of
from xcheck.formats.text import FRAME_HEADINGS, LABEL_HEADINGS, guess_separator, read_lines, split_cells
from xcheck.records.errors import InputError, did_you_mean, some, warn

_SUFFIXES = "|".join(re.escape(suffix) for suffix in sorted(FRAME_SUFFIXES | {".wav", ".flac", ".txt"}))
_FILE = re.compile(rf'"([^"]+)"(?=\s|$)|(.+?(?:{_SUFFIXES}))(?=\s|$)', re.IGNORECASE)
_INTEGER = re.compile(r"([-+]?\d{1,9})(?:[.,]0*)?")
_ROW = re.compile(r"0|[1-9][0-9]{0,9}")
_NAME_HEADING = re.compile(rf"({FRAME_HEADINGS}|index)s?([ _-]?(name|path|id|file))?")
_LABEL_HEADING = re.compile(rf"(true[ _-]?)?({LABEL_HEADINGS}|class|category|y)s?([ _-]?(id|idx|index|name))?")
_HEADER_LINES = 10


class LabelEntry(NamedTuple):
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
    entries: list[LabelEntry]

    @classmethod
    def read(cls, path: Path) -> "LabelFile":
        if path.suffix.lower() == ".npy":
            values = ArrayFile.open(path).whole().squeeze()
            if values.ndim > 1:
                raise InputError(f"--labels {path} has the shape {values.shape}. It needs one class index per frame.")
            entries = [
                LabelEntry(number, None, str(value)) for number, value in enumerate(values.reshape(-1).tolist(), 1)
            ]
        elif path.suffix.lower() == ".json":
            entries = _json_entries(path)
        else:
            lines = read_lines(path)
            if kind := kind_of(path, [line for _, line in lines]):
                raise _not_labels(path, kind)
            entries = _entries(_rows(lines), path)
        if not any(entry.label for entry in entries):
            raise InputError(f"--labels {path} holds no labels. Write a line of `file label` for each frame.")
        return cls(path, entries)

    @property
    def frames(self) -> list[str] | None:
        """The frames that it names, in its order."""
        return None if self.entries[0].frame is None else [_portable(entry.frame or "") for entry in self.entries]

    @property
    def counts_its_lines(self) -> bool:
        """Whether a number in the files' names is their position, from 0 or 1, as in `val_00000001.jpg`."""
        numbers = [re.findall(r"\d{1,18}", name) for name in self.frames or ()]
        for column in zip(*numbers):
            first = int(column[0])
            if first <= 1 and all(int(number) == position for position, number in enumerate(column, first)):
                return True
        return False

    def match(
        self,
        frames: Sequence[str],
        data: object,
        *,
        allow_unknown: bool = False,
        by_path: Mapping[str, str] | None = None,
    ) -> dict[str, LabelEntry]:
        """Each frame's entry. A label for no frame is an error, as it usually means a wrong file or a typo.

        `by_path` gives frames by the absolute paths of their files. Where `is_by_position`, the caller must check
        the order.
        """
        if self.frames is None:
            if len(self.entries) != len(frames):
                raise InputError(
                    f"{self.path} gives {len(self.entries):,} labels without file names, and {data} has "
                    f"{len(frames):,} frames. Give one label per frame, or lines of `file label`."
                )
            return dict(zip(frames, self.entries))
        finder, matched = FrameFinder(frames), dict[str, LabelEntry]()
        if self.is_by_position(frames, allow_unknown=allow_unknown):
            return {frame: self.entries[int(frame)] for frame in frames}
        for name, entry in zip(self.frames, self.entries):
            frame = by_path.get(os.path.normpath(self.path.parent / name)) if by_path else None
            frame = frame or finder.find(name)
            if frame is None and not allow_unknown and not name.startswith("#"):  # else a line commented out
                raise InputError(
                    f"{self.path} line {entry.line} names {entry.frame}, which is not in {data}."
                    f"{did_you_mean(name, frames[:20_000]) or ' Remove the line, or add the file.'}"
                )
            if frame is not None and matched.setdefault(frame, entry).label != entry.label:
                raise InputError(
                    f"{self.path} gives {frame} two labels, on lines {matched[frame].line} and {entry.line}. Keep one."
                )
        return matched

    def is_by_position(self, frames: Sequence[str], *, allow_unknown: bool = False) -> bool:
        """Whether the frames are rows of an array, or samples of a log, for which this lists the original files."""
        is_numbered = bool(frames) and all(_ROW.fullmatch(frame) and int(frame) < len(self.entries) for frame in frames)
        if not is_numbered or not (allow_unknown or len(frames) == len(self.entries)):
            return False
        names, finder = self.frames, FrameFinder(frames)
        return names is not None and not any(name.isdecimal() or finder.find(name) for name in names)

    def resolve(
        self, entries: Mapping[str, LabelEntry], class_names: Sequence[str], count: int | None
    ) -> dict[str, int]:
        """Class indices. `count` is the number of classes, where known."""
        index, known = ClassIndex(class_names), dict[str, int]()
        for entry in entries.values():
            if entry.label and entry.label not in known:
                known[entry.label] = self._class_of(entry, index, class_names, count)
        return {frame: known[entry.label] for frame, entry in entries.items() if entry.label}

    def _class_of(self, entry: LabelEntry, index: ClassIndex, class_names: Sequence[str], count: int | None) -> int:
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
    """Finds a frame by its name, a longer path that ends in it, or its unique base name or stem.

    Failing those, letter case is ignored, as on the disk where the name may have been written.
    """

    def __init__(self, frames: Sequence[str]) -> None:
        self._exact = {_portable(frame): frame for frame in frames}

    def find(self, name: str) -> str | None:
        parts = name.split("/")
        for first in range(len(parts)):
            if frame := self._exact.get("/".join(parts[first:])):
                return frame
        return self._short.get(name) or self._caseless.get(name.casefold())

    @cached_property
    def _short(self) -> dict[str, str]:
        return self._unique(str)

    @cached_property
    def _caseless(self) -> dict[str, str]:
        return self._unique(str.casefold)

    def _unique(self, spell: Callable[[str], str]) -> dict[str, str]:
        pairs = [(short, frame) for full, frame in self._exact.items() for short in self._short_forms(spell(full))]
        counts = Counter(short for short, _ in pairs)
        return {short: frame for short, frame in pairs if counts[short] == 1}

    @staticmethod
    def _short_forms(name: str) -> set[str]:
        parts = name.split("/")
        tails = {"/".join(parts[first:]) for first in range(len(parts))}
        return tails | {tail.rpartition(".")[0] for tail in tails if "." in parts[-1]}


def _not_labels(path: Path, kind: str) -> InputError:
    return InputError(
        f"--labels {path} looks like {kind}, from which xcheck reads no labels. Give a class per frame: as lines of "
        '`file label`, a CSV, a .npy, or a .json of {"file": label}. '
        "For boxes, give COCO's JSON of instances or a folder of YOLO text; for masks, a folder of images."
    )


def _json_entries(path: Path) -> list[LabelEntry]:
    document = read_json(path)
    first = document[0] if isinstance(document, list) and document else document
    if isinstance(first, dict) and (kind := coco_kind(first)):
        raise _not_labels(path, kind)
    labels = list(document.values()) if isinstance(document, dict) else document
    if not isinstance(labels, list) or not all(isinstance(label, int | str) for label in labels):
        raise InputError(f'--labels {path} is neither {{"file": label, ...}} nor a list of labels. Write it as one.')
    frames = list(document) if isinstance(document, dict) else [None] * len(labels)
    return [LabelEntry(number, frame, str(label)) for number, (frame, label) in enumerate(zip(frames, labels), 1)]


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
        if not line[match.end() :] and (index := re.fullmatch(r"(\d{1,9})\s+(.+)", line)):
            return [index[2], index[1]]  # the label comes first
        return [cell for cell in (match[1] or match[2], line[match.end() :].strip().strip('"')) if cell]
    words = line.split()
    if len(words) > 1 and _INTEGER.fullmatch(words[-1]):
        return line.rsplit(None, 1)
    return line.split(None, 1) if words[0].isdecimal() or is_header([line]) else [line]


def _entries(rows: list[tuple[int, list[str]]], path: Path) -> list[LabelEntry]:
    rows = [row for row in rows if row[1]]
    if not rows:
        return []
    header, rows = _take_header(rows)
    width = max(len(header), Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0)
    if width == 1:
        return [LabelEntry(number, None, cells[0]) for number, cells in rows]
    headings = [heading.lower() for heading in header]
    with_files = [column for column, cell in enumerate(rows[0][1]) if _FILE.fullmatch(cell)] if rows else []
    with_heading = [column for column, heading in enumerate(headings) if _NAME_HEADING.fullmatch(heading)]
    name_column = (with_files or with_heading or [0])[0]
    padded = [cells + [""] * width for _, cells in rows]
    others = [*range(name_column + 1, width)] or [*range(name_column)]
    label_column = _label_column(header, others, padded, path)
    return [LabelEntry(number, cells[name_column], cells[label_column]) for (number, _), cells in zip(rows, padded)]


def _label_column(header: list[str], candidates: list[int], rows: list[list[str]], path: Path) -> int:
    """The column headed as a label, else the last one that varies, as in `file,12,label` and `file,label,test`."""
    if headed := [column for column, heading in enumerate(header) if _LABEL_HEADING.fullmatch(heading.lower())]:
        return min(headed, key=lambda column: header[column].lower() == "y")  # which may be a coordinate
    varying = [column for column in candidates if len({cells[column] for cells in rows}) > 1] or candidates[-1:]
    combinations = {tuple(cells[column] for column in varying) for cells in rows}
    indices = [column for column in varying if rows and _INTEGER.fullmatch(rows[0][column])]
    # An index beside its name leaves no doubt.
    agree = len(indices) < 2 and all(len(set(values)) == len(combinations) for values in zip(*combinations))
    if agree and varying[-1] == candidates[-1]:
        return varying[-1]
    if header:
        raise InputError(f"In {path}, several of {some(header, 8)} could be the label. Head that column `label`.")
    warn(f"{path} has no header, so its column {varying[-1] + 1} is taken as the label. A heading `label` chooses.")
    return varying[-1]


def _take_header(rows: list[tuple[int, list[str]]]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Lines above the data are titles and a header: they hold no file name and no index, where the data does."""

    def is_data(cells: list[str]) -> bool:
        return any(_FILE.fullmatch(cell) or _INTEGER.fullmatch(cell) for cell in cells)

    first = next((position for position, (_, cells) in enumerate(rows[:_HEADER_LINES]) if is_data(cells)), None)
    headers = [position for position, (_, cells) in enumerate(rows[:_HEADER_LINES]) if is_header(cells)]
    if headers and not is_data(rows[headers[0]][1]) and (first is None or len(rows[headers[0]][1]) > 1):
        first = headers[0] + 1 if first is None or first < headers[0] else first
    return (rows[first - 1][1], rows[first:]) if first else ([], rows)
