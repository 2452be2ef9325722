"""A sweep as a document, and as a page with each reference's ports by accuracy against latency."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from xcheck.features.sweep.result import Cell, Sweep
from xcheck.records.errors import counted, some
from xcheck.records.experiment import SCORE_LABELS, main_metric, main_metrics
from xcheck.reports.document import Bullets, Commands, Document, Headline, Log, Paragraph, Table, TestCase
from xcheck.reports.html.blocks import Chart, Key, Page, Part
from xcheck.reports.html.plot import Label, Mark, Plot, fitting_axis, linear_axis
from xcheck.reports.words import MISSING, file_size, number, percent, shorten

_MOST_REMARKS, _MOST_LOGS, _LOG_LINES = 12, 3, 8
_OUTCOMES = {"pass": "passed", "fail": "failed", "failed": "broke", "timeout": "timed out"}
_MARKS = {
    "reference": ("other", "diamond"),
    "pass": ("a", "circle"),
    "fail": ("bad", "cross"),
    "inconclusive": ("b", "triangle"),
}
_MOST_CHARTS, _MOST_NAMED = 8, 40
_LABEL_WIDTH, _LABEL_HEIGHT = 0.09, 0.07  # shares of a phone's plot; points closer than this share a label


_FIGURES: dict[str, Callable[[Cell], str]] = {
    "distance": lambda cell: number(cell.distance),
    "latency": lambda cell: MISSING if cell.latency_ms is None else f"{number(cell.latency_ms)} ms",
    "size": lambda cell: file_size(cell.size_bytes),
    "arena": lambda cell: file_size(cell.arena_bytes),
}


def document(result: Sweep) -> Document:
    if result.dry_run:
        return _plan(result)
    metrics = main_metrics(cell.metrics for cell in (*result.references, *result.cells))
    has_marks = any(cell.best_trade_off for cell in result.cells)
    return [
        Headline(_headline(result), "fail" if result.verdict == "error" else result.verdict),
        *(Paragraph(sentence) for sentence in _fastest(result)),
        Table(
            ("", "verdict", *(SCORE_LABELS[metric] for metric in metrics), *_FIGURES, ""),
            [_row(result, cell, metrics) for cell in _in_order(result)],
            footer="* a best trade-off: no other port is as good in quality, latency, size and arena"
            if has_marks
            else "",
            right_aligned=range(2, 2 + len(metrics) + len(_FIGURES)),
        ),
        Bullets(_remarks(result)),
        *_logs(result),
        Commands(list(_next_steps(result))),
    ]


def _in_order(result: Sweep) -> list[Cell]:
    ports = defaultdict(list)
    for cell in result.cells:
        ports[cell.reference].append(cell)
    return [cell for reference in result.references for cell in (reference, *ports[reference.name])]


def _headline(result: Sweep) -> str:
    outcomes = Counter(cell.verdict or cell.status for cell in result.cells)
    parts = [f"{outcomes.pop('pass', 0):,} of {counted(len(result.cells), 'port')} passed"]
    parts += [f"{count:,} {_OUTCOMES.get(outcome, outcome)}" for outcome, count in outcomes.items()]
    reused = sum(cell.reused for cell in result.cells)
    return ", ".join(parts) + (f" ({reused:,} unchanged, so not run again)" if reused else "")


def _fastest(result: Sweep) -> Iterator[str]:
    references = {reference.name: reference for reference in result.references}
    for cell in [cell for cell in result.cells if cell.fastest][:_MOST_REMARKS]:
        reference = references[cell.reference or ""]
        before, after = reference.latency_ms, cell.latency_ms or 0
        ratio = f", {after / before:.2f}x the time of {result.label(reference)}" if before else ""
        yield f"The fastest port that passes is {result.label(cell)}: {number(after)} ms{ratio}."


def _row(result: Sweep, cell: Cell, metrics: Sequence[str]) -> tuple[str, ...]:
    outcome = {"complete": "reference", "failed": "broken"}.get(cell.status, cell.status)
    marks = " ".join(mark for mark, applies in (("*", cell.best_trade_off), ("fastest", cell.fastest)) if applies)
    figures = [
        *(percent(cell.metrics.get(metric)) for metric in metrics),
        *(figure(cell) for figure in _FIGURES.values()),
    ]
    return result.label(cell), cell.verdict or outcome, *figures, marks


def _remarks(result: Sweep) -> list[str]:
    """Broken cells first. Cells of which the same is said share a line."""
    about: dict[str, list[str]] = defaultdict(list)
    cells = sorted(_in_order(result), key=lambda cell: not cell.is_broken)
    for cell in cells:
        if cell.reasons:
            about[shorten(" ".join(" ".join(cell.reasons).split()), 300)].append(result.label(cell))
    for cell in cells:
        for warning in cell.warnings:
            about[warning].append(result.label(cell))
    remarks = [f"{some(names, 3)}: {remark}" for remark, names in about.items()]
    if len(remarks) > _MOST_REMARKS:
        remarks[_MOST_REMARKS:] = [f"... {len(remarks) - _MOST_REMARKS:,} more (--format json)"]
    if not result.dry_run and not all(cell.timed_alone for cell in result.cells):
        remarks.append("Jobs shared the machine, so latencies are rough. With profile = true, a port runs alone.")
    return remarks


def _logs(result: Sweep) -> Sequence[Log]:
    logs = []
    for cell in _in_order(result):
        printed = cell.log.rpartition("Error: ")[0] if "\nError: " in f"\n{cell.log}" else cell.log  # said above
        if lines := [line for line in printed.splitlines() if line.strip()]:
            shown = "\n".join(shorten(line, 200) for line in lines[-_LOG_LINES:])
            logs.append(Log(shown, f"The log of {result.label(cell)}"))
    return logs[:_MOST_LOGS]


def _next_steps(result: Sweep) -> Iterator[str]:
    if failing := next((cell for cell in result.cells if cell.verdict == "fail"), None):
        yield shlex.join(["xcheck", "explain", failing.reference or "", failing.name])
    statuses = {cell.status for cell in (*result.references, *result.cells)}
    if kinds := [kind for kind in ("failed", "timeout") if kind in statuses]:
        yield shlex.join(["xcheck", "sweep", result.file, "--retry", ",".join(kinds)])
    elif "interrupted" in statuses:
        yield shlex.join(["xcheck", "sweep", result.file])


def _plan(result: Sweep) -> Document:
    cells = _in_order(result)
    due = sum(cell.status == "planned" for cell in cells)
    counts = f"{counted(len(result.references), 'reference')} and {counted(len(result.cells), 'port')}"
    return [
        Headline(f"The plan holds {counts}: {counted(due, 'job')} to run"),
        Table(("", "action", "model", "build", "runtime", "options"), [_planned(result, cell) for cell in cells]),
        Bullets(_remarks(result)),
    ]


def _planned(result: Sweep, cell: Cell) -> tuple[str, ...]:
    action = {"planned": "run", "complete": "unchanged"}.get(cell.status, f"skip ({cell.status})")
    options = shorten(" ".join(f"{key}={value}" for key, value in cell.options.items()), 60)
    return result.label(cell), action, cell.model, " ".join(cell.stages) or MISSING, cell.runtime, options or MISSING


def cases(result: Sweep) -> list[TestCase]:
    """One per port, and one for a reference that is broken. A port that was not run is skipped, never passed."""
    found = []
    for cell in _in_order(result):
        if cell.reference or cell.is_broken:
            status = "error" if cell.is_broken else cell.verdict or "waived"
            message = " ".join(cell.reasons) or ("This was a dry run." if result.dry_run else "")
            found.append(
                TestCase(cell.reference or cell.name, cell.name, status, message, f"{message}\n{cell.log}".strip())
            )
    if not result.dry_run and all(cell.status == "unavailable" for cell in result.cells):
        found.append(TestCase(result.file, "verdict", "inconclusive", "No port could run, so nothing was checked."))
    return found


def page(result: Sweep) -> Page:
    parts: list[Part] = list(document(result))
    place = next(place for place, part in enumerate(parts) if isinstance(part, Table))
    charts = [_chart(result, reference) for reference in result.references[:_MOST_CHARTS]]
    parts[place + 1 : place + 1] = [chart for chart in charts if chart]
    return Page("sweep", result.file, parts)


def _chart(result: Sweep, reference: Cell) -> Chart | None:
    """Without labels there is no accuracy, and the distance from the reference stands in."""
    ports, has_labels = result.ports_of(reference), reference.score is not None
    figures = [
        (cell, cell.latency_ms, quality)
        for cell in (reference, *ports)
        if (quality := cell.score if has_labels else 0.0 if cell is reference else cell.distance) is not None
        and math.isfinite(quality)
        and cell.latency_ms is not None
        and (cell is reference or cell.verdict)
    ]
    if not any(cell.verdict for cell, _, _ in figures):
        return None
    qualities = [quality for _, _, quality in figures]
    across = fitting_axis([latency for _, latency, _ in figures])
    up = linear_axis(qualities, _percent, least_step=0.001) if has_labels else linear_axis(qualities)
    distance = next((cell.measure for cell in ports if cell.measure), "distance")
    measure = SCORE_LABELS.get(main_metric(reference.metrics) or "", distance)
    latency_title = "median latency, ms (log scale)" if across.is_log else "median latency, ms"
    plot = Plot(latency_title, across.marks(), measure, up.marks())
    points, legend = [], []
    for place, (cell, latency, quality) in enumerate(figures, 1):
        name, outcome = result.label(cell), cell.verdict or "reference"
        style, shape = _MARKS[outcome]
        title = f"{name}: {up.words(quality)}, {number(latency)} ms"
        points.append(Mark(across.at(latency), up.at(quality), style, shape, title))
        legend.append(Key(style, f"{place}: {shorten(name, 60)}" + ("" if name == outcome else f" ({outcome})"), shape))
    plot.marks.extend(points)
    if len(points) <= _MOST_NAMED:
        plot.marks.extend(numbered(points))
    else:
        legend = [Key(style, outcome, shape) for outcome, (style, shape) in _MARKS.items()]
    missing = len(ports) - sum(cell is not reference for cell, _, _ in figures)
    caption = f"Better is {'up' if has_labels else 'down'} and to the left."
    if missing:
        caption += f" Not drawn, for want of figures: {counted(missing, 'port')}."
    whose = f": {result.label(reference)}" if len(result.references) > 1 else ""
    return Chart(f"{'Accuracy' if has_labels else 'Distance'} against latency{whose}", plot, caption, legend)


def _percent(share: float) -> str:
    return percent(share).replace(".0%", "%")


def numbered(points: Sequence[Mark]) -> list[Label]:
    """Numbers from 1. Points too close to label apart share one label, in which they are listed from left to right."""
    groups: list[list[tuple[int, Mark]]] = []
    for place, point in sorted(enumerate(points, 1), key=lambda entry: entry[1].x):
        near = (
            group
            for group in groups
            if point.x - group[-1][1].x < _LABEL_WIDTH and abs(point.y - group[-1][1].y) < _LABEL_HEIGHT
        )
        if (found := next(near, None)) is None:
            groups.append(found := [])
        found.append((place, point))
    labels = []
    for group in groups:
        anchor = group[0][1] if group[-1][1].x > 0.6 else group[-1][1]
        labels.append(Label(anchor.x, anchor.y, ", ".join(str(place) for place, _ in group)))
    return labels
