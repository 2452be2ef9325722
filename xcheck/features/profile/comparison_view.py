"""Two profiles as a document, and as a page with their ops side by side."""

from collections.abc import Callable, Iterator, Sequence

from xcheck.features.profile.gates import describe_fallbacks
from xcheck.features.profile.result import OpChange, OpTiming, ProfileComparison, ProfileReport
from xcheck.features.profile.trace import chrome_trace
from xcheck.features.profile.view import MOST_BARS, Backends, source_of
from xcheck.records.errors import some
from xcheck.reports.document import Bullets, Document, Headline, Table
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Page
from xcheck.reports.words import MISSING, duration, op_name, percent, signed


def document(result: ProfileComparison) -> Document:
    unpaired = [
        f"Only in {label}: {some(map(op_name, names), len(names) if result.show is None else 5)}"
        for label, names in ((result.a, result.only_in_a), (result.b, result.only_in_b))
        if names
    ]
    is_gated = any(gate.name == "no-fallback" for gate in result.gates)
    fallbacks = [f"{result.b}: {describe_fallbacks(result.fallbacks)}"] if result.fallbacks and not is_gated else []
    return [
        Headline(_headline(result), result.verdict),
        Bullets([gate.detail for gate in result.gates]),
        Table(("", result.a, result.b), list(_facts(result))),
        _changes(result),
        Bullets(unpaired, "Unpaired"),
        Bullets([*fallbacks, *result.notes], "Notes"),
    ]


def _headline(result: ProfileComparison) -> str:
    found = result.slowdown
    if found is None:
        return f"{result.b} and {result.a} have no total time in the same unit"
    interval = "no interval" if found.low is None else f"interval {found.low:+.0%} to {found.high:+.0%}"
    if found.noise:
        return f"{result.b} differs from {result.a} only by noise: {found.estimate:+.1%} ({interval})"
    if not found.beyond_noise:
        return f"{result.b} differs from {result.a} by {found.estimate:+.1%}, which may be noise ({interval})"
    direction = "slower" if found.estimate > 0 else "faster"
    return f"{result.b} is {direction} than {result.a}: {found.estimate:+.1%} ({interval})"


def _facts(result: ProfileComparison) -> Iterator[tuple[str, ...]]:
    yield "source", *map(source_of, result.sides)
    if found := result.slowdown:
        yield found.measure, duration(found.a, found.unit), duration(found.b, found.unit)
    facts: dict[str, Callable[[ProfileReport], str]] = {
        "load": lambda side: duration(side.load_us, "us"),
        "unaccounted": lambda side: (
            duration(side.totals[0].unaccounted, side.totals[0].unit) if side.totals else MISSING
        ),
        "ops": lambda side: f"{sum(op.role == 'op' for op in side.ops):,}",
        "delegated": lambda side: f"{sum(op.role == 'op' and op.delegated for op in side.ops):,}",
    }
    for name, fact in facts.items():
        cells = [fact(side) for side in result.sides]
        if set(cells) - {MISSING, "0"}:
            yield name, *cells


def _changes(result: ProfileComparison) -> Table:
    shown = result.ops[: result.show]
    header = (result.by, "paired by", result.a, result.b, "change", "interval", "part", "")
    footer = f"... {len(result.ops) - len(shown):,} more (--show all)" if len(shown) < len(result.ops) else ""
    return Table(header, [_row(op, result.basis) for op in shown], footer=footer, right_aligned=range(2, 7))


def _row(op: OpChange, basis: str) -> tuple[str, ...]:
    def amount(value: float) -> str:
        return percent(value) if basis == "share" else duration(value, op.unit)

    def step(value: float) -> str:
        return f"{value * 100:+.1f} points" if basis == "share" else signed(duration(value, op.unit))

    counts = "" if len(op.a_ops) == len(op.b_ops) == 1 else f", {len(op.a_ops)} to {len(op.b_ops)}"
    return (
        op_name(op.name),
        f"{op.paired_by}{counts}" if op.paired_by else "unpaired",
        amount(op.a) if op.a_ops else MISSING,
        amount(op.b) if op.b_ops else MISSING,
        step(op.change),
        MISSING if op.low is None or op.high is None else f"{step(op.low)} to {step(op.high)}",
        percent(op.part),
        "noise" if op.noise else "",
    )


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
    caption = "The largest change comes first."
    if len(shown) < len(changes):
        caption += f" {len(shown)} of {len(changes):,} are drawn."
    header = (result.by, result.a, result.b, "back end")
    return Bars(header, [row(change) for change in shown], f"{title}, side by side", caption, backends.legend())


def trace(result: ProfileComparison) -> str:
    return chrome_trace(result.sides)
