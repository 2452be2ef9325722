"""A profile as a Chrome trace: the average inference, laid out end to end, with one track per level of nesting."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xcheck.features.profile.result import OpTiming, ProfileReport
from xcheck.records.plain import to_plain


def chrome_trace(reports: Sequence[ProfileReport]) -> str:
    phases = [(report, phase) for report in reports for phase in ("execute", "load")]
    events = [event for process, (report, phase) in enumerate(phases, 1) for event in _events(report, phase, process)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, allow_nan=False)


def _events(report: ProfileReport, phase: str, process: int) -> Iterator[dict[str, Any]]:
    children = defaultdict(list)
    for timing in report.ops:
        if timing.phase == phase and timing.role != "detail":
            children[timing.parent].append(timing)
    if children:
        title = f"{report.experiment}: {'average inference' if phase == 'execute' else 'loading'}"
        yield {"ph": "M", "name": "process_name", "pid": process, "tid": 0, "ts": 0, "args": {"name": title}}
    ends: dict[int, float] = defaultdict(float)

    def lay_out(parent: str | None, start: float, depth: int) -> Iterator[dict[str, Any]]:
        ends[depth] = max(ends[depth], start)  # ops that ran in parallel may outlast their parent
        for timing in children[parent]:
            begin = ends[depth]
            ends[depth] = round(begin + _microseconds(timing), 3)
            yield _event(timing) | {"ts": begin, "pid": process, "tid": depth}
            yield from lay_out(timing.id, begin, depth + 1)

    yield from lay_out(None, 0.0, 1)


def _microseconds(timing: OpTiming) -> float:
    return round(timing.avg, 3) if timing.unit == "us" else 0.0


def _event(timing: OpTiming) -> dict[str, Any]:
    """Cycles are not time, so such an event is an instant, with its count among its arguments."""
    extent = {"ph": "X", "dur": _microseconds(timing)} if timing.unit == "us" else {"ph": "i", "s": "t"}
    return {"name": timing.name, "cat": timing.backend or timing.role, **extent, "args": to_plain(timing)}
