"""Rows of a table, from CSV or JSON Lines, as frames. Wide tables have a row per frame."""

import itertools
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xcheck.importers.base import Importer
from xcheck.importers.frames import ImportedFrame
from xcheck.importers.printed import split_numbers, to_number
from xcheck.importers.table_columns import ColumnRoles, Row, TableCells, are_numbered
from xcheck.records.errors import InputError, some, warn
from xcheck.records.tensors import Array, Tensors
from xcheck.tasks import may_hold

_SINGLE_ROLES = ("frame", "label", "index", "latency", "ignored")
_FILE_NAME = re.compile(r"\w\.(jpe?g|png|bmp|webp|tiff?|raw|bin|npy|wav|flac)$", re.IGNORECASE)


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
    has_one_length = len(parts) == len(frames) and may_hold(importer.context.task, "classes")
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


def table_frames(importer: Importer, headings: Sequence[str], rows: Iterator[Row]) -> Iterator[ImportedFrame]:
    """A cell is text, or nested lists of text."""
    opening = list(itertools.islice(rows, 20))
    if not opening:
        return iter(())
    columns, first = ColumnRoles.from_headings(headings), opening[0][1]
    if not importer.context.is_format_named and not _holds_results(importer, columns, opening):
        raise InputError(
            f"The format of {importer.path} is unknown: it is a table, but none of its headings marks frames "
            "or a model's outputs. If it does hold a row of outputs per frame, add --from csv or --from jsonl."
        )
    roles = columns.roles
    if "output" in roles and (_is_list(first[roles["output"]]) or to_number(first[roles["output"]]) is not None):
        columns.values.append(roles.pop("output"))
    for role in [role for role in roles if role in _SINGLE_ROLES and isinstance(first[roles[role]], list)]:
        columns.values.append(roles.pop(role))  # an output that happens to have such a name
    if "prediction" in roles and "value" not in roles and _holds_fractions(first[roles["prediction"]]):
        roles["value"] = roles.pop("prediction")
    words = [p for p in columns.values if not any(_holds_numbers(cells[p]) for _, cells in opening)]
    if words and "frame" not in roles:
        roles["frame"] = words[0]
    if unused := [headings[position] for position in words if position != roles.get("frame")]:
        warn(f"Left out the columns of {importer.path.name} that hold no numbers: {some(unused)}.")
    columns.values = sorted(set(columns.values) - set(words))
    cells, every = TableCells(importer, columns), itertools.chain(opening, rows)
    if _is_long(columns, opening):
        labeled = {(cells.text(row, "frame"), cells.text(row, "label")) for _, row in opening}
        if len(labeled) > len(dict(labeled)):  # a frame has one true label, so these are its classes
            roles.setdefault("class", roles.pop("label"))
        if columns.values:
            warn(f"Left out the columns {some(headings[p] for p in columns.values)} of {importer.path.name}.")
        return long_frames(importer, cells, every)
    return _WideRows(importer, cells, first).frames(every)


def _holds_results(importer: Importer, columns: ColumnRoles, opening: list[Row]) -> bool:
    """Any tool's report is a table of numbers too, so something must speak of frames, scores or the reference."""
    context, roles = importer.context, columns.roles
    if roles.keys() & {"value", "class", "prediction"} or columns.ranked_classes:
        return True
    if "frame" in roles:
        names = [str(cells[roles["frame"]]) for _, cells in opening]
        is_vague = columns.headings[roles["frame"]].lower() in ("", "#", "name", "id", "index", "idx", "i")
        if not is_vague or all(context.find(name) or _FILE_NAME.search(name) for name in names):
            return True
    positions = sorted([*columns.values, *([roles["output"]] if "output" in roles else [])])
    numeric = [position for position in positions if _holds_numbers(opening[0][1][position])]
    headings = {columns.headings[position] for position in numeric}
    if headings & {"output", *context.class_names, *(spec.name for spec in context.outputs)} or are_numbered(headings):
        return True
    if any(_FILE_NAME.search(str(opening[0][1][position])) for position in positions if position not in numeric):
        return True
    rows = [[to_number(word) or 0.0 for p in numeric for word in _flat(cells[p])] for _, cells in opening]
    are_tensors = len(rows) > 1 and any(isinstance(opening[0][1][position], list) for position in numeric)
    are_probabilities = all(abs(sum(row) - 1) < 0.05 for row in rows)
    return are_tensors or are_probabilities or len(rows[0]) == context.class_count


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or cell.startswith(("[", "(")) or len(split_numbers(cell)) > 1


def _holds_fractions(cell: Any) -> bool:
    return any(not (to_number(word) or 0.0).is_integer() for word in _flat(cell, words=False))


def _holds_numbers(cell: Any) -> bool:
    if isinstance(cell, list):
        return not cell or _holds_numbers(cell[0])
    return cell == "[]" or any(to_number(word) is not None for word in split_numbers(str(cell))[:1])


def _is_long(columns: ColumnRoles, opening: list[Row]) -> bool:
    roles = columns.roles
    if "value" not in roles or "frame" not in roles or _is_list(opening[0][1][roles["value"]]):
        return False
    frames = [str(cells[roles["frame"]]) for _, cells in opening]
    is_keyed = bool(roles.keys() & {"index", "class", "output"}) and not columns.values
    return is_keyed or len(set(frames)) < len(frames)


class _WideRows:
    def __init__(self, importer: Importer, cells: TableCells, first: Sequence[Any]) -> None:
        self._importer, self._cells = importer, cells
        columns, roles = cells.columns, cells.columns.roles
        values = sorted([*columns.values, *([roles["value"]] if "value" in roles else [])])
        self._classes = columns.ranked_classes or [roles[role] for role in ("prediction", "class") if role in roles][:1]
        self._scores = columns.ranked_scores
        listed = sum(len(_flat(first[position], words=False)) for position in self._classes)
        if not self._scores and values == [roles.get("value")] and len(_flat(first[values[0]])) == listed:
            self._scores, values = values, []
        if "class" in roles and _is_list(first[roles["class"]]) and len(values) > 1:  # a detector's outputs
            values = sorted([*values, roles["class"]])
        self._lists = {columns.headings[position]: position for position in values if _is_list(first[position])}
        singles = [position for position in values if position not in self._lists.values()]
        known = [spec.name for spec in importer.context.outputs]
        if list(self._lists.values()) == [roles.get("value")] and len(known) < 2 and singles:
            warn(f"Left out {some(columns.headings[p] for p in singles)}, beside the scores of {importer.path.name}.")
            singles = []
        if self._lists:
            self._groups = {columns.headings[position]: [position] for position in singles}
        else:
            self._groups = columns.outputs(self._in_class_order(singles), known) if singles else {}
        self._sizes: dict[str, tuple[int, int]] = {}
        if values:
            importer.outputs.bind([*self._groups, *self._lists])
        elif not self._classes:
            raise InputError(
                f"{importer.path} has no column of scores or classes among {some(columns.headings)}. "
                "Head them as frame,p0,p1,... or frame,index,value or frame,prediction."
            )

    def frames(self, rows: Iterator[Row]) -> Iterator[ImportedFrame]:
        cells = self._cells
        for count, (line, row) in enumerate(rows):
            name, label, latency = cells.frame(row, count), cells.label(row), cells.latency(row)
            if self._groups or self._lists:
                yield ImportedFrame(name, self._outputs(row, line), label=label, latency_ms=latency)
                continue
            classes = [cells.class_of(word, line) for p in self._classes for word in _flat(row[p], words=False)]
            scores = [cells.number(word, line) for position in self._scores for word in _flat(row[position])]
            if not classes or (self._scores and len(scores) != len(classes)):
                raise InputError(f"{cells.where(line)} lacks a class or its score. Complete the row.")
            yield ImportedFrame(name, {}, classes, scores if self._scores else None, label, latency)

    def _in_class_order(self, positions: list[int]) -> list[int]:
        by_heading = {self._cells.columns.headings[position]: position for position in positions}
        names = self._importer.context.class_names
        is_by_name = len(positions) == len(names) and by_heading.keys() == set(names)
        return [by_heading[name] for name in names] if is_by_name else positions

    def _outputs(self, row: Sequence[Any], line: int) -> Tensors:
        printed, where = self._importer.printed, self._cells.where(line)
        outputs = {}
        for name in self._importer.outputs.names:
            if name in self._lists:
                outputs[name] = self._nested(name, row[self._lists[name]], line)
            else:
                outputs[name] = printed[name].parse([str(row[position]) for position in self._groups[name]], where)
        return outputs

    def _nested(self, name: str, cell: Any, line: int) -> Array:
        self._importer.has_batch_axis = True
        values = self._importer.printed[name].parse(_flat(cell), self._cells.where(line))
        shape = []
        while isinstance(cell, list):
            shape.append(len(cell))
            cell = cell[0] if cell else None
        if len(shape) > 32 or (shape and np.prod(shape) != len(values)):
            raise InputError(f"{self._cells.where(line)} has lists of unequal length in {name}. Make it a tensor.")
        first_line, size = self._sizes.setdefault(name, (line, len(values)))
        may_be_scores = len(shape) < 2 and len(self._lists) == 1 and may_hold(self._importer.context.task, "classes")
        if size != len(values) and may_be_scores and not self._importer.outputs.varies(name):
            raise InputError(
                f"{self._cells.where(line)} holds {len(values):,} values, and line {first_line} holds {size:,}. "
                "Correct it; if the length varies by frame, add -o shape=? or --task tensor."
            )
        return values.reshape(shape or -1)


def _flat(cell: Any, words: bool = True) -> list[str]:
    """Without `words`, text that is no list of numbers stays whole, as a class's name must."""
    if not isinstance(cell, list):
        return split_numbers(cell) if words or not re.search(r"[^\W\d]", cell) else [cell]
    while any(isinstance(item, list) for item in cell):
        cell = [part for item in cell for part in (item if isinstance(item, list) else [item])]
    return list(map(str, cell))
