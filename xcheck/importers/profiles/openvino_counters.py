"""The counters that OpenVINO's benchmark_app reports."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from xcheck.importers.profiles.base import MICROSECONDS, ProfileImporter, has_columns, table_rows
from xcheck.numerics.timings import average
from xcheck.records.timing import OpSamples, Statistics

_TOTAL = "Total"
_WANTED = "OpenVINO counters. Run benchmark_app with -report_type average_counters"


class OpenVINOCountersImporter(ProfileImporter):
    """Per-op timings in the counter reports of OpenVINO's benchmark_app."""

    @classmethod
    def detect(cls, path: Path) -> bool:
        return has_columns(path, "layername", "execstatus")

    def events(self) -> list[OpSamples]:
        requests: list[list[OpSamples]] = []  # a detailed report has a table for each inference request
        ops: list[OpSamples] = []
        for number, row in table_rows(self.path, "layername", _WANTED):
            name, status = row.get("layername", ""), row.get("execstatus", "")
            time = Statistics(self._microseconds(row, f"line {number}"))
            if name.lower() == _TOTAL.lower() and not status:
                requests.append([OpSamples(_TOTAL, _TOTAL, (), statistics=time), *ops])
                ops = []
            elif status.upper().endswith("EXECUTED"):
                op_types = (row["layertype"],) if row.get("layertype") else ()
                ops.append(OpSamples(name, name, (), op_types, parent=_TOTAL, backend="OpenVINO", statistics=time))
        if ops or not requests:
            raise self.broken("its table does not end with the row Total")
        return self._averaged([request for request in requests if len(request) > 1])

    def _microseconds(self, row: Mapping[str, str], where: str) -> float:
        column = next((key for key in row if key.startswith("realtime")), None)
        if column is None:
            raise self.broken(f"{where} has no realTime")
        return self.duration(row[column], where) * MICROSECONDS.get(column.removeprefix("realtime"), MICROSECONDS["ms"])

    def _averaged(self, requests: list[list[OpSamples]]) -> list[OpSamples]:
        """The counters of each request are averages already, so they are no samples of single inferences."""
        events: dict[str, OpSamples] = {}
        sums: dict[str, float] = {}
        for event in (event for request in requests for event in request):
            events.setdefault(event.id, event)
            sums[event.id] = sums.get(event.id, 0) + average(event)
        return [dataclasses.replace(e, statistics=Statistics(sums[e.id] / len(requests))) for e in events.values()]
