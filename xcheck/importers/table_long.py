"""Long tables: a row per value, in any order. They are held in memory, at 12 bytes a row."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xcheck.importers.base import Importer
from xcheck.importers.frames import ImportedFrame
from xcheck.importers.table_cells import Row, TableCells
from xcheck.records.errors import InputError
from xcheck.records.tensors import Array


@dataclass
class _Values:
    """One output of one frame."""

    indices: "array[int]" = field(default_factory=lambda: array("i"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass
class _Frame:
    name: str
    label: int | None
    latency_ms: float | None
    outputs: dict[str, _Values] = field(default_factory=dict)


def long_frames(importer: Importer, cells: TableCells, rows: Iterator[Row]) -> Iterator[ImportedFrame]:
    frames = _gather(importer, cells, rows)
    parts = [part for frame in frames for part in frame.outputs.values()]
    width = max(importer.context.class_count or 0, *(max(part.indices) + 1 for part in parts))
    dense = [sorted(part.indices) == list(range(len(part.indices))) for part in parts]
    is_by_class = "class" in cells.columns.roles and "index" not in cells.columns.roles and len(parts) == len(frames)
    # Rows that cover no frame's every class are its best ones.
    are_lists = is_by_class and not any(len(part.indices) == width > 1 for part in parts)
    are_lists &= not (all(dense) and len({len(part.indices) for part in parts}) == 1 and len(parts[0].indices) > 1)
    has_one_length = len(parts) == len(frames) and importer.context.task in (None, "classification")
    longest = max(len(part.indices) for part in parts) if has_one_length and not importer.settings["shape"] else 0
    for frame in frames:
        _check_distinct(frame, importer)
        if are_lists:
            (part,) = frame.outputs.values()
            yield ImportedFrame(frame.name, {}, part.indices, part.values, frame.label, frame.latency_ms)
        else:
            outputs = {name: _vector(part, longest, frame, importer) for name, part in frame.outputs.items()}
            yield ImportedFrame(frame.name, outputs, label=frame.label, latency_ms=frame.latency_ms)


def _gather(importer: Importer, cells: TableCells, rows: Iterator[Row]) -> list[_Frame]:
    frames: dict[str, _Frame] = {}
    indices: dict[str, int] = {}
    key = next((role for role in ("index", "class") if role in cells.columns.roles), None)
    for line, row in rows:
        frame = frames.get(text := cells.text(row, "frame"))
        if frame is None:
            frame = frames[text] = _Frame(cells.frame(row, len(frames)), cells.label(row), cells.latency(row))
        output = cells.text(row, "output") or "output"
        part = frame.outputs.get(output) or frame.outputs.setdefault(output, _Values())
        if key and (word := cells.text(row, key)) not in indices:
            indices[word] = _index(word, cells, line)
        part.indices.append(indices[word] if key else len(part.indices))
        part.values.append(importer.printed[output].parse([cells.text(row, "value")], cells.where(line))[0])
    return list(frames.values())


def _index(word: str, cells: TableCells, line: int) -> int:
    """A melted table has its former headings here, such as `p3`."""
    match = re.fullmatch(r"[^\W\d]+[ _\[]?(\d{1,6})\]?", word)
    return int(match[1]) if match and cells.find_class(word) is None else cells.class_of(word, line)


def _check_distinct(frame: _Frame, importer: Importer) -> None:
    for part in frame.outputs.values():
        if len(set(part.indices)) < len(part.indices):
            found, counts = np.unique(part.indices, return_counts=True)
            raise InputError(
                f"{importer.path} has several rows for index {found[counts.argmax()]} of frame {frame.name}. Keep one."
            )


def _vector(part: _Values, least: int, frame: _Frame, importer: Importer) -> Array:
    missing = set(range(max(least, len(part.indices)))) - set(part.indices)
    if missing:
        raise InputError(
            f"{importer.path} has no row for index {min(missing)} of frame {frame.name}. Indices run from 0 without "
            "gaps; for only the best classes, head the column `class`."
        )
    return np.array(part.values)[np.argsort(part.indices)]
