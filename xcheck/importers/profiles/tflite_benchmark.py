"""The op profile of TFLite's benchmark_model, as text or as what it calls CSV."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path

from xcheck.formats.text import stream_lines
from xcheck.importers.profiles.base import ProfileImporter, column_key, head
from xcheck.numerics.timings import average, is_partition
from xcheck.records.errors import InputError
from xcheck.records.timing import OpSamples, Statistics

_WHOLE_RUN = "All ops"
_LOG_PREFIX = re.compile(r"^(INFO: ?|\d\d-\d\d [\d:.]+ +\d+ +\d+ [VDIWE] \S+ *: ?)")  # its own, and logcat's
_NUMBER = r"[-+]?(?:[\d.]{1,30}(?:e[-+]?\d{1,3})?|nan|inf)%?"
_GAP = r"(?: *[,;\t] *| +)"
_TIMES = re.compile(r"count=(\d{1,12})((?: \w+=\S+)*)")
_CALLS_SUBGRAPHS = ("WHILE", "IF", "CALL_ONCE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")


@dataclass
class _OpTable:
    """One `Run Order`. Its role is load, main, subgraph or delegate."""

    role: str
    columns: list[str] = field(default_factory=list)
    ops: list[OpSamples] = field(default_factory=list)
    total: Statistics | None = None
    is_open: bool = True


class TfliteBenchmarkImporter(ProfileImporter):
    """Per-op timings in the log or CSV of TFLite's benchmark_model."""

    shows_cpu_ops = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        marks = r"= run order =|operator-wise profiling info|inference timings in us|running benchmark for at least"
        return bool(re.search(marks, head(path)))

    def events(self) -> list[OpSamples]:
        tables = self._tables()
        mains = [table for table in tables if table.role == "main"]
        if not mains:
            raise InputError(
                f"{self.path} holds no table of the ops in an inference. Run benchmark_model with "
                "--enable_op_profiling=true, and save its whole output."
            )
        if any(table.total is None for table in tables):
            raise self.broken("a table lacks its closing line, `Timings (microseconds)`")
        if len(mains) > 1:
            raise InputError(f"{self.path} holds {len(mains)} benchmarks. Save each to a file of its own.")
        events = [OpSamples(_WHOLE_RUN, _WHOLE_RUN, (), statistics=mains[0].total)]
        for table in tables:
            events += _placed(table, mains[0])
        return events

    def _tables(self) -> list[_OpTable]:
        tables: list[_OpTable] = []
        role, last_times = "main", ""  # the oldest logs have no headings
        for number, raw in stream_lines(self.path):
            unquoted = raw.replace('"', "") if raw.startswith('"') else raw  # a spreadsheet may quote every cell
            line = _LOG_PREFIX.sub("", unquoted).strip(" \t,;")
            lowered, table = line.lower(), tables[-1] if tables else None
            if "= run order =" in lowered:
                tables.append(_OpTable(role))
            elif lowered.startswith(("=====", "number of nodes")) and table:
                table.is_open = False
            elif "timings (microseconds)" in lowered and table:
                table.total, table.is_open = table.total or self._statistics(line, number), False
            elif table and table.is_open and line:
                self._add_row(table, line, number)
            elif lowered.startswith("count="):
                last_times = line
            elif "inference timings in us" in lowered and last_times:
                self.latency = OpSamples("latency", "Latency", (), statistics=self._statistics(last_times, number))
            else:
                role = _role(lowered, role)
                self.accelerator_requested |= "will not be executed by the delegate" in lowered
        return tables

    def _statistics(self, line: str, number: int) -> Statistics:
        found = _TIMES.search(line)
        given = dict(pair.split("=", 1) for pair in found[2].split()) if found else {}
        if found is None or ("avg" not in given and int(found[1]) > 1 and "all same" not in line):
            raise self.broken(f"line {number} holds no timings")
        only = given.get("curr", "").partition("(")[0]
        values = {key: self.duration(given.get(key, only), f"line {number}") for key in ("avg", "min", "max")}
        spread = self.duration(given["std"], f"line {number}") if "std" in given else None
        return Statistics(**values, std=spread, count=int(found[1]))

    def _add_row(self, table: _OpTable, line: str, number: int) -> None:
        if not table.columns:
            header = [column_key(cell) for cell in re.split(r"\]\s*\[|[,;\t]", line)]
            table.columns = header[1:-1]
            if (header[0], header[-1]) != ("nodetype", "name") or "avgms" not in header or len(header) > 16:
                raise self.broken(f"line {number} is not the header of an op table")
            return
        # Neither types nor names are quoted, and both may hold commas. The run of numbers between them is sure.
        found = re.search(f"(?<=\\S){_GAP}((?:{_NUMBER}{_GAP}){{{len(table.columns)}}})(?=\\S)", line)
        if found is None:
            raise self.broken(f"line {number} is not a row of the op table")
        cells = dict(zip(table.columns, re.findall(_NUMBER, found[1])))
        per_call, calls = (self.duration(cells.get(key, "1"), f"line {number}") for key in ("avgms", "timescalled"))
        op_type, name = line[: found.start()].strip(), line[found.end() :].replace("\t", ",")
        statistics = Statistics(per_call * 1000 * max(calls, 1))
        table.ops.append(OpSamples(f"line {number}", name, (), (op_type,), statistics=statistics))


def _role(line: str, role: str) -> str:
    if "benchmark initialization" in line:
        return "load"
    if "regular benchmark runs" in line:
        return "main"
    headings = {"primary graph": "main", "subgraph (index": "subgraph", "delegate internal": "delegate"}
    found = next((headings[start] for start in headings if line.startswith(start)), role)
    return role if role == "load" else found


def _placed(table: _OpTable, main: _OpTable) -> list[OpSamples]:
    """The tables of subgraphs and of delegates' insides repeat time that the main table holds."""
    if table.role == "load":
        return [dataclasses.replace(op, phase="load", op_types=()) for op in table.ops]
    ops = [_with_backend(op, is_inside=table.role == "delegate") for op in table.ops]
    if table.role == "main":
        return ops
    is_caller = is_partition if table.role == "delegate" else lambda op: op.op_types[0] in _CALLS_SUBGRAPHS
    callers = [op for op in main.ops if is_caller(op)]
    if table.role == "delegate" and len(callers) == 1 and sum(map(average, ops)) <= 1.05 * average(callers[0]):
        backend = _with_backend(callers[0], is_inside=False).backend
        return [dataclasses.replace(op, parent=callers[0].id, backend=backend) for op in ops]
    return [
        dataclasses.replace(op, parent=callers[0].id if len(callers) == 1 else _WHOLE_RUN, detail=True) for op in ops
    ]


def _with_backend(op: OpSamples, is_inside: bool) -> OpSamples:
    op = dataclasses.replace(op, parent=_WHOLE_RUN)
    if is_inside or op.name.startswith("Delegate/"):
        backend = "XNNPACK" if re.search(r" \(N[A-Z]", op.op_types[0]) else "delegate"
        return dataclasses.replace(op, delegated=True, backend=backend)
    return dataclasses.replace(op, delegated=is_partition(op), backend=op.op_types[0] if is_partition(op) else "CPU")
