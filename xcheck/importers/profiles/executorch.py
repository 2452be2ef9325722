"""ExecuTorch's ETDump, and the table that its Inspector prints."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from xcheck.formats import etdump
from xcheck.formats.etdump import DELEGATE_CALL, OPERATOR_CALL, WHOLE_RUN, describe, with_bare_calls_placed
from xcheck.formats.files import open_binary
from xcheck.importers.profiles.base import MICROSECONDS, SKIP, ProfileImporter, has_columns, table_rows
from xcheck.numerics.timings import scaled
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_TEXT_BYTES
from xcheck.records.options import Option
from xcheck.records.timing import OpSamples, Statistics

_STATISTICS = ("avg", "p10", "p50", "p90", "min", "max")
_WANTED = "ExecuTorch events. Save what Inspector.print_data_tabular() prints, or use save_data_to_tsv()"


class EtdumpImporter(ProfileImporter):
    """Per-op timings in an ExecuTorch ETDump (.etdp)."""

    options = (
        Option("tick", "The unit of the device's clock.", default="ns", choices=(*MICROSECONDS, "cycles")),
        SKIP,
    )
    shows_cpu_ops = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        with open_binary(path) as file:
            return path.suffix.lower() in (".etdp", ".etdump") or etdump.is_etdump(file.read(12))

    def events(self) -> list[OpSamples]:
        if self.path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{self.path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Record fewer runs.")
        with open_binary(self.path) as file:
            return etdump.read_ops(file.read(), str(self.path), MICROSECONDS.get(self.settings["tick"]))


class InspectorImporter(ProfileImporter):
    """Per-op timings in the table or TSV of ExecuTorch's Inspector."""

    shows_cpu_ops = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        return has_columns(path, "eventblockname", "eventname")

    def events(self) -> list[OpSamples]:
        events: list[OpSamples] = []
        counted, scale = set(), 1.0
        for number, row in table_rows(self.path, "eventname", _WANTED):
            name = row.get("eventname", "")
            event = describe(str(len(events)), name, row.get("isdelegatedop", "").lower() == "true")
            if event is not None:
                heading = self._unit(row, number)
                scale = MICROSECONDS.get(heading, 1.0)
                events.append(self._measured(event, row, heading, f"line {number}"))
                counted |= {event.id} if name.endswith(("(cycles)", "(us)")) else set()
        # Values that a back end logged itself are headed as times. Newer releases also scale them as nanoseconds.
        extremes = [s for e in events if e.id in counted and e.statistics for s in (e.statistics.min, e.statistics.max)]
        restore = 1.0 if all(value is None or value.is_integer() for value in extremes) else scale * 1000
        if restore != 1:
            self.notes.append(f"Inspector had divided the back end's counts by {restore:,.0f}; that is undone here.")
        return self._nested([scaled(event, restore if event.id in counted else scale) for event in events])

    def _unit(self, row: Mapping[str, str], number: int) -> str:
        unit = next((key.removeprefix("avg") for key in row if key.startswith("avg")), None)
        if unit is None or "isdelegatedop" not in row or row["isdelegatedop"].lower() not in ("true", "false"):
            raise self.broken(f"line {number} lacks some of its cells")
        if unit not in (*MICROSECONDS, "cycles"):
            raise self.broken("its avg column names no unit, such as (ms)")
        return unit

    def _measured(self, event: OpSamples, row: Mapping[str, str], unit: str, where: str) -> OpSamples:
        values = {name: self.duration(row[name + unit], where) for name in _STATISTICS if name + unit in row}
        starts = row.get("starttime", "")
        total = re.search(r"\((\d{1,9}) total\)", starts)
        count = int(total[1]) if total else starts.count(",") + 1 if starts.endswith("]") else None
        return dataclasses.replace(
            event,
            statistics=Statistics(**values, count=count),
            op_types=tuple(re.findall(r"'([^']+)'", row.get("optypes", ""))) or event.op_types,
            unit="cycles" if unit == "cycles" else event.unit,
            backend=row.get("delegatebackendname") or event.backend,
        )

    def _nested(self, events: Sequence[OpSamples]) -> list[OpSamples]:
        """Rows come in the order in which events ended, so a row's parent is further down."""
        runs = [event.id for event in events if event.name == WHOLE_RUN]
        if len(runs) != 1:
            raise self.broken(f"it has {len(runs)} rows {WHOLE_RUN}, and the table of one method ends with one")
        nested: list[OpSamples] = []
        run, call, loader = runs[0], None, None
        for event in reversed(events):
            follower = nested[-1] if nested else event
            if event.name == WHOLE_RUN:
                parent = None
            elif event.phase == "load":
                loader = event.id if event.name == "Program::load_method" else loader
                parent = loader if event.name == "Method::init" else None
            elif event.name in (DELEGATE_CALL, OPERATOR_CALL):
                call, parent = event.id, run
            else:
                parent = (call or run) if event.delegated else call if follower.name == OPERATOR_CALL else run
            nested.append(dataclasses.replace(event, parent=parent))
        return with_bare_calls_placed(nested[::-1])
