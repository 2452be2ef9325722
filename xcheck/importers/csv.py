"""Results in a table of text, as programs and spreadsheets save it."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from xcheck.formats.kinds import kind_of
from xcheck.formats.text import guess_separator, restore_formula, split_cells, stream_lines
from xcheck.importers.base import Importer, head_text
from xcheck.importers.frames import FIRST, batched
from xcheck.importers.printed import NumberStyle, split_numbers, to_number
from xcheck.importers.table import table_frames
from xcheck.importers.table_columns import Row, role_of, whole_number
from xcheck.records.errors import InputError, counted, note, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.tasks import may_hold

_OPENING_LINES = 50
_SUMMARIES = ("total", "sum", "average", "mean")
_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}

TextRow = tuple[int, list[str]]


class CsvImporter(Importer):
    """A table with a row per frame (frame,p0,p1,...) or per value (frame,index,value); the header is optional."""

    aliases = ("tsv",)
    options = (
        Option("separator", "Between cells. [default: detected]", choices=tuple(_SEPARATORS)),
        Option("header", "Whether the first row holds headings. [default: detected]", bool),
        FIRST,
    )
    priority = -30

    @classmethod
    def detect(cls, path: Path) -> bool:
        head = head_text(path)
        lines = [line for line in head.splitlines()[:_OPENING_LINES] if line.strip()]
        if not lines or "\0" in head or kind_of(path, lines):
            return False
        if path.suffix.lower() in (".csv", ".tsv"):
            return True
        numeric = sum(
            all(to_number(word) is not None for word in split_numbers(line)[-2:][1:] or [line]) for line in lines
        )
        return numeric * 2 >= len(lines)

    def batches(self) -> Iterator[FrameBatch]:
        rows = self._rows()
        opening = list(itertools.islice(rows, _OPENING_LINES))
        start = self._first_data_row(opening)
        if start >= len(opening):
            raise InputError(f"{self.path} holds no rows of numbers. Check that the tool wrote its results.")
        data = opening[start:]
        headings = self._headings(opening[start - 1][1] if start else None, data)
        checked = (
            self._padded(row, len(headings)) for row in itertools.chain(data, rows) if self._is_data(row, headings)
        )
        return batched(table_frames(self, headings, checked), self.path)

    def _rows(self) -> Iterator[TextRow]:
        lines = ((n, line) for n, line in _whole_rows(self.path) if not re.match(r'"?#(\s|$)', line))
        opening = list(itertools.islice(lines, _OPENING_LINES))
        separator = _SEPARATORS.get(self.settings["separator"]) or _separator([line for _, line in opening])

        def split(line: str) -> list[str]:
            return line.split() if separator == " " else split_cells(line, separator)

        style = NumberStyle(self.path, [split(line) for _, line in opening])
        for number, line in itertools.chain(opening, lines):
            cells = style.plain(split(line), number)
            if cells and not (len(line) == 5 and line.lower().startswith("sep=")):
                yield number, [restore_formula(cell) for cell in cells] if "'" in line else cells

    def _first_data_row(self, opening: list[TextRow]) -> int:
        """Above it may be titles, then headings."""
        rows = [cells for _, cells in opening]
        if self.settings["header"] is not None:
            return int(self.settings["header"])
        for position, cells in enumerate(rows):
            if _is_header(cells, rows[position + 1 : position + 2]):
                return position + 1
            following = rows[position + 1] if position + 1 < len(rows) else cells
            is_title = len(cells) < len(following) and not _is_number(cells[0]) and len(cells) <= 2
            if any(map(_is_number, cells)) and not is_title:
                return position
        return len(rows)

    def _headings(self, header: list[str] | None, data: list[TextRow]) -> list[str]:
        width = len(data[0][1])
        if header and len(header) >= width - 1 and (len(header) > 1 or width == 1 or role_of(header[0])):
            # R leaves out the heading of its row names.
            return ["", *header] if len(header) == width - 1 and not _is_number(data[0][1][0]) else header
        firsts = [cells[0] for _, cells in data]
        if width == 3 and len(set(firsts)) < len(firsts) and not any(map(_is_number, firsts)):
            return ["frame", "class" if may_hold(self.context.task, "classes") else "index", "value"]
        is_counter = width > 1 and len(data) > 2 and self._counts_frames(firsts, width)
        if is_counter:
            note(f"The first column of {self.path.name} counts from {firsts[0]}, so it is read as the frame's number.")
        outputs = [f"output[{index}]" for index in range(width)]
        is_named = is_counter or not any(map(_is_number, firsts))
        return ["frame", *outputs[:-1]] if is_named else outputs

    def _counts_frames(self, firsts: list[str], width: int) -> bool:
        """The reference's size tells a counter from a first value that happens to count."""
        size = sum(math.prod(axis or 0 for axis in spec.shape) for spec in self.context.outputs)
        starts = () if size == width else (0, 1) if size == width - 1 else (0,)
        return any(list(map(whole_number, firsts)) == list(range(start, start + len(firsts))) for start in starts)

    def _is_data(self, row: TextRow, headings: list[str]) -> bool:
        line, cells = row
        if cells[0].lower() in _SUMMARIES and not self.context.find(cells[0]) and role_of(headings[0]) == "frame":
            warn(f"Left out line {line} of {self.path.name}, which is headed {cells[0]} and so is no frame.")
            return False
        return cells != headings  # files that were joined repeat them

    def _padded(self, row: TextRow, width: int) -> Row:
        line, cells = row
        if len(cells) > width:
            raise InputError(
                f"{self.path} line {line} has {counted(len(cells), 'cell')}, and the table has {width:,} columns. "
                "Correct the line, and quote cells that hold the separator."
            )
        return line, cells + [""] * (width - len(cells))


def _whole_rows(path: Path) -> Iterator[tuple[int, str]]:
    """A quoted cell may hold line breaks."""
    lines = stream_lines(path)
    for number, line in lines:
        parts, is_open = [line], line.count('"') % 2 == 1 and bool(re.search(r'(^|[,;\t|])"[^"]*$', line))
        for _, more in itertools.islice(lines, _OPENING_LINES if is_open else 0):
            parts.append(more)
            if more.count('"') % 2:
                is_open = False
                break
        if is_open:
            raise InputError(f"{path} line {number} opens a quote that is not closed. Correct it.")
        yield number, "\n".join(parts)


def _separator(lines: list[str]) -> str:
    """A space where there is no other, unless the lines are single cells."""
    unbracketed = [re.sub(r"\[[^\[\]]*\]", "0", line) for line in lines]
    if separator := guess_separator(lines if '"' in "".join(lines) else unbracketed):
        return separator
    spaced = sum(len(line.split()) > 1 and _is_number(line.split()[-1]) for line in unbracketed)
    return " " if spaced * 2 > len(lines) and unbracketed == lines else "\t"


def _is_number(cell: str) -> bool:
    """Or a list of them."""
    words = split_numbers(cell)[:3]
    return bool(words) and all(to_number(word) is not None for word in words)


def _is_header(cells: list[str], following: list[list[str]]) -> bool:
    named = [cell for cell in cells if not _is_number(cell)]
    numbers = [cell for cell in cells if _is_number(cell)]
    # pandas heads unnamed columns 0, 1, 2..., and people 1, 2, 3...
    from_zero, from_one = (numbers == list(map(str, range(start, start + len(numbers)))) for start in (0, 1))
    has_fractions = any("." in cell and _is_number(cell) for row in following for cell in row)
    if numbers:
        is_plausible = len(numbers) > 2 or (len(numbers) > 1 and has_fractions) or bool(named)
        if all(role_of(cell) for cell in named):
            return is_plausible and (from_zero or (from_one and any(named)))
        return (from_zero or from_one) and len(numbers) > 2 and has_fractions and not re.search(r"[.\d]", named[0])
    return any(role_of(cell) for cell in named if cell) and all(len(row) <= len(cells) + 1 for row in following)
