"""The costliest ops as bars, colored by back end."""

from collections.abc import Iterator

from xcheck.records.profile_report import ProfileReport
from xcheck.reports.durations import duration, op_name
from xcheck.reports.html.backends import Backends
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Page
from xcheck.reports.views.profile import document

MOST_BARS = 40


def page(report: ProfileReport) -> Page:
    headline, gates, facts, *tables = document(report)
    return Page("profile", report.experiment, [headline, gates, facts, *_charts(report), *tables])


def _charts(report: ProfileReport) -> Iterator[Bars]:
    """One for each unit, since cycles and time share no scale."""
    timings = [op for op in report.ops if op.role == "op"] if report.by == "op" else report.groups
    for unit in dict.fromkeys(op.unit for op in timings):
        ranked = sorted((op for op in timings if op.unit == unit), key=lambda op: -op.avg)
        shown, longest = ranked[:MOST_BARS], ranked[0].avg or 1
        backends = Backends(shown)
        rows = [
            BarRow(
                op_name(op.name), [Bar(op.avg / longest, duration(op.avg, unit), backends.style(op))], backends.name(op)
            )
            for op in shown
        ]
        title = f"{'Time' if unit == 'us' else 'Cycles'} per {report.by.replace('backend', 'back end')}"
        caption = f"The {len(shown)} costliest of {len(ranked):,}." * (len(shown) < len(ranked))
        yield Bars((report.by, "average", "back end"), rows, title, caption, backends.legend())
