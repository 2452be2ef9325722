"""A history as a document with sparklines, and as a page with a chart for each figure."""

import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xcheck.features.history.metrics import LATENCY, TRENDS
from xcheck.features.history.result import History, LevelChange, Mover, SeriesHistory, SeriesPoint
from xcheck.records.errors import counted
from xcheck.reports.document import Block, Bullets, Commands, Document, Headline, Paragraph, Table, TestCase
from xcheck.reports.html.blocks import Chart, Key, Page, Part, Row
from xcheck.reports.html.plot import Line, Mark, Plot, Tick, fitting_axis, linear_axis
from xcheck.reports.words import MISSING, minute, op_name, shorten

_BARS, _SPARK_WIDTH = "▁▂▃▄▅▆▇█", 30
_MOST_STEPS, _MOST_CHARTED, _MOST_MARKED = 6, 8, 120
TREND_HEADER, TREND_FIGURES = ("series", "points", "figure", "trend", "first", "newest", "steps", ""), (1, 4, 5, 6)
NO_SERIES = "There is no series yet. Record each night's run with the same --name and --replace, or with a sweep."
# The address to which a point leads, given the step that it begins, if any.
PointLink = Callable[[SeriesPoint, LevelChange | None], str | None]


def document(result: History) -> Document:
    steps = [block for series in result.series for block in _steps(series)]
    return [*_summary(result), *steps, *_remarks(result)]


def page(result: History) -> Page:
    parts: list[Part] = list(_summary(result))
    for place, series in enumerate(each for each in result.series if len(each.points) > 1):
        if place < _MOST_CHARTED:
            parts += [Headline(series.name), Row(charts(series))]
        parts += _steps(series)
    return Page("history", ", ".join(series.name for series in result.series[:3]), [*parts, *_remarks(result)])


def cases(result: History) -> list[TestCase]:
    return [
        TestCase("history", series.name, "fail" if series.regressions else "pass", regressed(series))
        for series in result.series
    ]


def sparkline(values: Sequence[float]) -> str:
    """A range under a tenth of the values is drawn lower, so that noise looks like noise."""
    parts = [part.mean() for part in np.array_split(np.array(values), min(len(values), _SPARK_WIDTH))]
    low, span = min(parts), max(max(parts) - min(parts), 0.1 * abs(max(parts)), 1e-300)
    return "".join(_BARS[round((part - low) / span * (len(_BARS) - 1))] for part in parts)


def followed(series: SeriesHistory) -> list[str]:
    """A task's further scores are in the JSON only."""
    metrics = [metric for metric in TRENDS if series.values(metric)]
    return [metric for place, metric in enumerate(metrics) if not (place and TRENDS[metric].is_score)]


def regressed(series: SeriesHistory) -> str:
    return "; ".join(regression.reason for regression in series.regressions)


def step_title(change: LevelChange) -> str:
    trend = TRENDS[change.metric]
    ratio = f" ({change.after / change.before:.3g}x)" if not trend.is_score and change.before > 0 else ""
    return f"{trend.label} from {trend.words(change.before)} to {trend.words(change.after)}{ratio}"


def night_facts(changes: Sequence[LevelChange]) -> list[str]:
    moved = f"It moved {', and '.join(map(step_title, changes))}."
    return [moved, *dict.fromkeys(fact for change in changes for fact in _facts(change))]


def night_commands(changes: Sequence[LevelChange]) -> list[str]:
    return list(dict.fromkeys(change.command for change in changes if change.command))


def _facts(change: LevelChange) -> Iterator[str]:
    changed = [
        f"{name} {shorten(a or MISSING, 60)} to {shorten(b or MISSING, 60)}" for name, (a, b) in change.settings.items()
    ]
    if change.blames_machine:
        yield "Nothing in the records changed, so the machine was probably busier or quieter."
    else:
        yield f"Changed: {'; '.join(changed)}." if changed else "No recorded setting changed. --meta records more."
    if change.frames:
        yield f"Frames that moved most: {_listed(change.frames)}."
    if change.ops:
        yield f"Ops that moved most: {_listed(change.ops)}."
    elif change.metric == LATENCY and change.command and not change.blames_machine:
        yield "Were both recorded with --profile, `xcheck profile` would show which ops moved."


def trend_rows(series: SeriesHistory, title: str) -> list[tuple[str, ...]]:
    first, *others = list(_trends(series)) or [(MISSING, "", "", "", "", "")]
    return [(title, f"{len(series.points):,}", *first), *(("", "", *row) for row in others)]


def _trends(series: SeriesHistory) -> Iterator[tuple[str, ...]]:
    for metric in followed(series):
        trend, values = TRENDS[metric], series.values(metric)
        steps = sum(change.metric == metric for change in series.changes)
        state = "regressed" if any(each.metric == metric for each in series.regressions) else ""
        yield trend.label, sparkline(values), trend.words(values[0]), trend.words(values[-1]), str(steps), state


def charts(series: SeriesHistory, link: PointLink = lambda point, change: None) -> list[Chart]:
    return [_chart(series, metric, link) for metric in followed(series)]


def _summary(result: History) -> list[Block]:
    if not result.series:
        return [Headline(NO_SERIES, result.verdict)]
    count, steps = (
        sum(bool(each.regressions) for each in result.series),
        sum(len(each.changes) for each in result.series),
    )
    state = f"{count:,} in a regression that nobody has accepted" if count else "no open regression"
    rows = [row for series in result.series for row in trend_rows(series, series.name)]
    footer = f"Distances are from {result.against}." if result.against else ""
    return [
        Headline(f"{len(result.series):,} series, {counted(steps, 'step')}, {state}", result.verdict),
        Bullets([f"{series.name}: its {each.reason}." for series in result.series for each in series.regressions]),
        Table(TREND_HEADER, rows, footer=footer, right_aligned=TREND_FIGURES),
    ]


def _steps(series: SeriesHistory) -> Iterator[Block]:
    """Figures that moved on one night share what is said of it."""
    nights = [list(changes) for _, changes in itertools.groupby(series.changes, lambda change: change.id)]
    if len(nights) > _MOST_STEPS:
        yield Paragraph(
            f"{series.name} moved on {counted(len(nights) - _MOST_STEPS, 'earlier night')} (--format json)."
        )
    for changes in nights[-_MOST_STEPS:]:
        title = f"Step in {series.name} at {changes[0].id[:8]} ({minute(changes[0].created)})"
        yield Bullets(night_facts(changes), title)
        yield Commands(night_commands(changes))


def _remarks(result: History) -> Iterator[Block]:
    yield Bullets([f"{series.name}: {text}" for series in result.series for text in series.notes])
    if newest := next((series.points[-1] for series in result.series if series.regressions), None):
        yield Paragraph(f'To accept a regression: `{shlex.join(["xcheck", "note", newest.id[:8]])} "the reason"`')


def _listed(moved: Sequence[Mover]) -> str:
    return ", ".join(f"{op_name(each.name)} ({each.amount})" for each in moved)


def _chart(series: SeriesHistory, metric: str, link: PointLink) -> Chart:
    trend, values, count = TRENDS[metric], series.values(metric), len(series.points)
    margin = 0.02 * max(values)
    around = [*values, max(min(values) - margin, 0)]
    up = linear_axis(around, trend.words, least_step=0.002) if trend.is_score else fitting_axis(values, trend.words)
    across = [place / (count - 1) if count > 1 else 0.5 for place in range(count)]
    when = slice(11, 16) if series.points[0].created[:10] == series.points[-1].created[:10] else slice(5, 10)
    ticks = [Tick(across[place], series.points[place].created[when]) for place in sorted({0, count // 2, count - 1})]
    plot = Plot("each experiment, in order", ticks, "", up.marks())
    placed = [
        (x, up.at(point.metrics[metric]), point) for x, point in zip(across, series.points) if metric in point.metrics
    ]
    for (x1, y1, earlier), (x2, y2, later) in itertools.pairwise(placed):
        if metric != LATENCY or earlier.machine == later.machine:
            plot.marks.append(Line(x1, y1, x2, y2, "a"))
    steps = {change.id: change for change in series.changes if change.metric == metric}
    for x, y, point in sorted(placed, key=lambda found: found[2].id in steps):
        title = f"{minute(point.created)}: {trend.words(point.metrics[metric])}"
        if change := steps.get(point.id):
            style, shape = ("bad", "cross") if change.is_worse else ("c", "diamond")
            plot.marks.append(Mark(x, y, f"{style} large", shape, f"Step: {step_title(change)}", link(point, change)))
        elif len(placed) <= _MOST_MARKED:
            plot.marks.append(Mark(x, y, "a small", "circle", title, link(point, None)))
    kinds = {change.is_worse for change in steps.values()}
    legend = [Key("bad", "a step for the worse", "cross")] * (True in kinds)
    legend += [Key("c", "a step for the better", "diamond")] * (False in kinds)
    caption = f"From {trend.words(values[0])} to {trend.words(values[-1])}, with {counted(len(steps), 'step')}."
    caption += " A step's mark leads to what moved." * (bool(steps) and plot.has_links)
    return Chart(trend.label[0].upper() + trend.label[1:] if not trend.is_score else trend.label, plot, caption, legend)
