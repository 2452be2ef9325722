"""The ops of two profiles side by side, colored by back end."""

from collections.abc import Iterator, Sequence

from xcheck.records.profile_report import OpChange, OpTiming, ProfileComparison
from xcheck.reports.durations import duration, op_name
from xcheck.reports.html.backends import Backends
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Page
from xcheck.reports.html.pages.profile import MOST_BARS
from xcheck.reports.views.profile_comparison import document
from xcheck.reports.words import MISSING, percent


def page(result: ProfileComparison) -> Page:
    headline, gates, facts, *tables = document(result)
    return Page("profile", f"{result.b} against {result.a}", [headline, gates, facts, *_charts(result), *tables])


def _charts(result: ProfileComparison) -> Iterator[Bars]:
    """One for each unit, since cycles and time share no scale."""
    by_unit: dict[str, list[OpChange]] = {}
    for change in result.ops:
        by_unit.setdefault("share" if result.basis == "share" else change.unit, []).append(change)
    return (_chart(result, changes, unit) for unit, changes in by_unit.items())


def _chart(result: ProfileComparison, changes: Sequence[OpChange], unit: str) -> Bars:
    known = [{op.name: op for op in (*side.groups, *side.ops) if op.role == "op"} for side in result.sides]
    backends = Backends(op for side in known for op in side.values())
    shown = changes[:MOST_BARS]
    longest = max(max(change.a, change.b) for change in shown) or 1

    def costliest(names: Sequence[str], side: dict[str, OpTiming]) -> OpTiming | None:
        return max((side[name] for name in names if name in side), key=lambda op: op.avg, default=None)

    def row(change: OpChange) -> BarRow:
        members = (change.a_ops, change.b_ops)
        ops = [costliest(names, side) for names, side in zip(members, known)]
        bars = [
            Bar(value / longest, percent(value) if unit == "share" else duration(value, unit), backends.style(op))
            if names
            else Bar(None, MISSING)
            for value, names, op in zip((change.a, change.b), members, ops)
        ]
        places = dict.fromkeys(backends.name(op) for op in ops if op and backends.name(op))
        return BarRow(op_name(change.name), bars, " to ".join(places))

    title = {"share": "Share of an inference", "us": "Time", "cycles": "Cycles"}[unit]
    caption = "The largest change comes first." + f" {len(shown)} of {len(changes):,} are drawn." * (
        len(shown) < len(changes)
    )
    header = (result.by, result.a, result.b, "back end")
    return Bars(header, [row(change) for change in shown], f"{title}, side by side", caption, backends.legend())
