"""One profile as a document, and as a page of bars that are colored by back end."""

from collections.abc import Iterable, Iterator, Sequence

from xcheck.features.profile.gates import describe_fallbacks
from xcheck.features.profile.result import OpTiming, ProfileReport, Total
from xcheck.features.profile.trace import chrome_trace
from xcheck.records.errors import counted
from xcheck.records.timing import Statistics
from xcheck.reports.document import Bullets, Document, Headline, Table
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Key, Page
from xcheck.reports.words import MISSING, duration, op_name, percent, shorten

_STYLES = ("a", "b", "c", "d", "e")
_STATISTICS = ("p10", "p50", "p90", "avg", "min", "max")
_MOST_PARTITIONS = 10
MOST_BARS = 40


class Backends:
    def __init__(self, ops: Iterable[OpTiming]) -> None:
        names = dict.fromkeys(self.name(op) for op in ops)
        self._styles = dict(zip([name for name in names if name], _STYLES))
        self._has_others = len(names) > len(self._styles) > 0

    @staticmethod
    def name(op: OpTiming) -> str:
        return (op.backend or "").removesuffix("ExecutionProvider") or ("delegated" if op.delegated else "")

    def style(self, op: OpTiming | None) -> str:
        return self._styles.get(self.name(op) if op else "", "other")

    def legend(self) -> list[Key]:
        keys = [Key(style, name) for name, style in self._styles.items()]
        return [*keys, Key("other", "other")] if self._has_others else keys


def document(report: ProfileReport) -> Document:
    ops = [op for op in report.ops if op.role == "op"]
    rows = ops if report.by == "op" else report.groups
    return [
        Headline(_headline(report, len(ops)), report.verdict),
        Bullets([gate.detail for gate in report.gates]),
        Table(("", ""), list(_facts(report))),
        *(_costliest(report, total, [row for row in rows if row.unit == total.unit]) for total in report.totals),
        _enclosing(report),
        _partitions(report),
        Bullets(report.notes, "Notes"),
    ]


def _headline(report: ProfileReport, ops: int) -> str:
    if report.latency_us is None and not report.totals:
        return f"{report.experiment}: no inference was timed"
    known, unit = (
        (report.latency_us, "us") if report.latency_us else (report.totals[0].statistics, report.totals[0].unit)
    )
    typical = duration(known.avg if known.p50 is None else known.p50, unit)
    typical = f"an estimated {typical}" if report.estimated else typical
    return f"{report.experiment}: {typical} per inference, {counted(ops, 'op') if ops else 'no per-op times'}"


def source_of(report: ProfileReport) -> str:
    return f"{report.source} (estimated, not measured)" if report.estimated else report.source


def _facts(report: ProfileReport) -> Iterator[tuple[str, str]]:
    yield "source", source_of(report)
    if (report.frames_per_inference or 1) > 1:
        yield "batch", f"{report.frames_per_inference} frames per inference"
    if report.load_us is not None:
        yield "load", duration(report.load_us, "us")
    if report.latency_us:
        yield "latency", _spread(report.latency_us, "us")
    for total in report.totals:
        yield "profiled" if total.unit == "us" else "cycles", _spread(total.statistics, total.unit)
    if report.fallbacks is not None and not report.gates:
        yield "fallbacks", describe_fallbacks(report.fallbacks)


def _spread(known: Statistics, unit: str) -> str:
    if known.count == 1:
        return f"{duration(known.avg, unit)} (1 sample)"
    names = ("p10", "p50", "p90", "avg") if known.p10 is not None else ("avg", "min", "max")
    text = ", ".join(f"{name} {duration(value, unit)}" for name in names if (value := getattr(known, name)) is not None)
    return f"{text} ({counted(known.count, 'sample')})" if known.count else text


def _costliest(report: ProfileReport, total: Total, rows: Sequence[OpTiming]) -> Table:
    ranked = sorted(rows, key=lambda row: -row.avg)
    shown, rest = ranked[: report.show], ranked[report.show :] if report.show is not None else []
    footer = []
    if rest:
        footer.append(f"... {len(rest):,} more, {duration(sum(row.avg for row in rest), total.unit)} (--show all).")
    if total.unaccounted is not None and total.statistics.avg:
        footer.append(_unaccounted(total.unaccounted, total))
    return _timings(report.by, shown, footer=" ".join(footer))


def _unaccounted(rest: float, total: Total) -> str:
    amount = f"{duration(abs(rest), total.unit)} ({percent(abs(rest) / total.statistics.avg)})"
    return f"Unaccounted for by any op: {amount}." if rest >= 0 else f"The ops add up to {amount} more than the total."


def _enclosing(report: ProfileReport) -> Table:
    """A wrapper around a single op would only repeat that op's row."""
    children: dict[str | None, list[OpTiming]] = {}
    for event in report.ops:
        children.setdefault(event.parent, []).append(event)
    rows = [event for event in report.ops if event.role == "enclosing" and not _wraps_one(event, children)]
    if len(rows) == 1 and rows[0].parent is None:
        rows = []
    timed = any(op.role == "op" and op.unit == "us" for op in report.ops)
    rests = [_unaccounted(t.unaccounted, t) for t in report.totals if t.unit == "us" and t.unaccounted and not timed]
    ranked = sorted(rows, key=lambda row: (row.unit != "us", -row.avg))[: report.show]
    return _timings("event", ranked, title="Enclosing events, which include their ops", footer=" ".join(rests))


def _wraps_one(event: OpTiming, children: dict[str | None, list[OpTiming]]) -> bool:
    inside = children[event.id]
    return event.parent is not None and len(inside) == 1 and inside[0].role == "op" and not inside[0].delegated


def _timings(what: str, rows: Sequence[OpTiming], title: str = "", footer: str = "") -> Table:
    held = [name for name in _STATISTICS if any(getattr(row, name) is not None for row in rows)]
    held = ["avg"] if all(row.min == row.max is not None for row in rows) else held
    about = ("type", "back end") if what == "op" else ()

    def cells(row: OpTiming) -> list[str]:
        facts = [shorten("+".join(row.op_types), 32) or MISSING, _place(row.backend, row.delegated)] if about else []
        times = [duration(getattr(row, name), row.unit) for name in held]
        return [op_name(row.name), *facts, percent(row.share), *times]

    header = (what, *about, "share", *held)
    return Table(header, [cells(row) for row in rows], title, footer, range(1 + len(about), len(header)))


def _place(backend: str | None, delegated: bool) -> str:
    name = (backend or "").removesuffix("ExecutionProvider")
    return f"{name} (delegated)".lstrip() if delegated and name else "delegated" if delegated else name or MISSING


def _partitions(report: ProfileReport) -> Table:
    parts = report.partitions if any(part.delegated for part in report.partitions) else ()
    shown = parts if report.show is None else parts[:_MOST_PARTITIONS]
    rows = [(_place(part.backend, part.delegated), f"{part.ops:,}", duration(part.avg, part.unit)) for part in shown]
    footer = f"... {len(parts) - len(shown):,} more (--show all)" if len(shown) < len(parts) else ""
    return Table(("back end", "ops", "avg"), rows, "Partitions, in the order in which they run", footer, (1, 2))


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
        caption = f"The {len(shown)} costliest of {len(ranked):,}." if len(shown) < len(ranked) else ""
        yield Bars((report.by, "average", "back end"), rows, title, caption, backends.legend())


def trace(report: ProfileReport) -> str:
    return chrome_trace([report])
