"""Rockchip's table of layers: cycles as its compiler estimates them, or times as `eval_perf` measures them."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path

from xcheck.formats.text import SEPARATORS, split_cells, stream_lines
from xcheck.importers.profiles.base import SKIP, ProfileImporter, column_key, head
from xcheck.records.errors import InputError, counted
from xcheck.records.timing import OpSamples

_HEADER = re.compile(r"\bID\W+OpType\W+DataType\W+Target\b", re.IGNORECASE)
_ROW = re.compile(r"(?<!\S)(\d{1,6}) +(\w+) +\w+ +(NPU|CPU|GPU)(?: +[(\\]\S*)* +(?=\d)", re.IGNORECASE)
# The columns between the shapes and the name. Which there are depends on the version and the chip, and some are blank.
_FIGURES = re.compile(r"(?:(?:Up:)?[-\d.,%/\\]+(?: +|$))*")
_EDGES = ("inputoperator", "outputoperator")  # they hand tensors over, on the CPU, for every model
_HEAD_CHARACTERS = 2**23  # a verbose build prints much before its table
_WANTED = "Save what RKNN(verbose=True) prints while it builds, or eval_perf() with perf_debug=True"


@dataclass
class _LayerTable:
    separator: str | None
    has_cycles: bool
    has_times: bool
    ops: list[OpSamples] = field(default_factory=list)
    cycles: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


class RknnTableImporter(ProfileImporter):
    """The layer table in RKNN's build log (estimated cycles), or of its eval_perf (times on a board)."""

    options = (SKIP,)
    shows_cpu_ops = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        start = head(path)
        return bool(_HEADER.search(head(path, _HEAD_CHARACTERS) if "rknn" in start else start))

    def events(self) -> list[OpSamples]:
        tables = self._tables()
        timed = [table for table in tables if any(table.times)]  # older compilers print that column, with zeros
        chosen = timed or tables
        if any(table.ops != chosen[0].ops for table in chosen):
            raise InputError(f"{self.path} holds the tables of several models. Save each to a file of its own.")
        self.accelerator_requested, self.estimated = True, not timed
        if timed:
            times = zip(*(table.times for table in timed))
            return [dataclasses.replace(op, samples=samples) for op, samples in zip(timed[0].ops, times)]
        costs = list(zip(tables[-1].ops, tables[-1].cycles))
        if unknown := sum(op.backend is not None and not cycles for op, cycles in costs):
            self.notes.append(f"The compiler gives no estimate for {counted(unknown, 'op')}, which the total lacks.")
        return [dataclasses.replace(op, samples=(cycles,), unit="cycles") for op, cycles in costs]

    def _tables(self) -> list[_LayerTable]:
        tables: list[_LayerTable] = []
        for number, line in stream_lines(self.path):
            if _HEADER.search(line):
                separator, headings = next((mark for mark in SEPARATORS if mark in line), None), column_key(line)
                tables.append(_LayerTable(separator, "cycles" in headings, "timeus" in headings))
            elif tables:
                self._add_row(tables[-1], line, number)
        if not tables:
            raise InputError(f"{self.path} holds no table of RKNN's layers. {_WANTED}.")
        if not all(table.ops and table.ops[-1].op_types[0].lower() == _EDGES[-1] for table in tables):
            raise self.broken("a table does not end with an OutputOperator")
        return tables

    def _add_row(self, table: _LayerTable, line: str, number: int) -> None:
        text = " ".join(split_cells(line, table.separator)) if table.separator else line
        row = _ROW.search(text)
        if row is None or (figures := _FIGURES.match(text, row.end())) is None:
            return
        if table.ops and int(row[1]) != int(table.ops[-1].id) + 1:
            raise self.broken(f"line {number} is layer {row[1]}, and the one before it is layer {table.ops[-1].id}")
        values = figures[0].replace("/", " ").split()
        count = 3 * table.has_cycles  # of the memory, of the NPU, and the larger of the two
        if len(values) < count + table.has_times:
            raise self.broken(f"line {number} lacks some of its cells")
        table.cycles.append(self.duration(values[count - 1], f"line {number}") if table.has_cycles else 0)
        table.times.append(self.duration(values[count], f"line {number}") if table.has_times else 0)
        table.ops.append(_op(row[1], row[2], row[3].upper(), text[figures.end() :].strip()))


def _op(identifier: str, op_type: str, target: str, full_name: str) -> OpSamples:
    name = re.sub(r"^\w+:", "", full_name) or f"{op_type} {identifier}"
    if op_type.lower() in _EDGES:
        return OpSamples(identifier, full_name or name, (), (op_type,))
    node = re.sub(rf"(#\d+)?(_{op_type})?$", "", name, count=1)  # without what the compiler adds
    aliases = (node,) if node != name else ()
    return OpSamples(identifier, name, (), (op_type,), delegated=target != "CPU", backend=target, aliases=aliases)
