"""Each reference's ports, by accuracy against latency."""

import math
from collections.abc import Sequence

from xcheck.records.errors import counted
from xcheck.records.sweep import Cell, Sweep
from xcheck.reports.document import Table
from xcheck.reports.html.blocks import Chart, Key, Page, Part
from xcheck.reports.html.plot import Label, Plot, Point, fitting_axis, linear_axis
from xcheck.reports.views.sweep import document
from xcheck.reports.words import number, percent, shorten

_MARKS = {
    "reference": ("other", "diamond"),
    "pass": ("a", "circle"),
    "fail": ("bad", "cross"),
    "inconclusive": ("b", "triangle"),
}
_MOST_CHARTS, _MOST_NAMED = 8, 40
_LABEL_WIDTH, _LABEL_HEIGHT = 0.09, 0.07  # shares of a phone's plot; points closer than this share a label


def page(result: Sweep) -> Page:
    parts: list[Part] = list(document(result))
    place = next(place for place, part in enumerate(parts) if isinstance(part, Table))
    charts = [_chart(result, reference) for reference in result.references[:_MOST_CHARTS]]
    parts[place + 1 : place + 1] = [chart for chart in charts if chart]
    return Page("sweep", result.file, parts)


def _chart(result: Sweep, reference: Cell) -> Chart | None:
    """Without labels there is no accuracy, and the distance from the reference stands in."""
    ports, has_labels = result.ports_of(reference), reference.accuracy.top1 is not None
    figures = [
        (cell, cell.latency_ms, quality)
        for cell in (reference, *ports)
        if (quality := cell.accuracy.top1 if has_labels else 0.0 if cell is reference else cell.distance) is not None
        and math.isfinite(quality)
        and cell.latency_ms is not None
        and (cell is reference or cell.verdict)
    ]
    if not any(cell.verdict for cell, _, _ in figures):
        return None
    qualities = [quality for _, _, quality in figures]
    across = fitting_axis([latency for _, latency, _ in figures])
    up = linear_axis(qualities, _percent, least_step=0.001) if has_labels else linear_axis(qualities)
    measure = "top-1" if has_labels else next((cell.measure for cell in ports if cell.measure), "distance")
    plot = Plot("median latency, ms" + " (log scale)" * across.is_log, across.marks(), measure, up.marks())
    points, legend = [], []
    for place, (cell, latency, quality) in enumerate(figures, 1):
        name, outcome = result.label(cell), cell.verdict or "reference"
        style, shape = _MARKS[outcome]
        title = f"{name}: {up.words(quality)}, {number(latency)} ms"
        points.append(Point(across.at(latency), up.at(quality), style, shape, title))
        legend.append(Key(style, f"{place}: {shorten(name, 60)}" + f" ({outcome})" * (name != outcome), shape))
    plot.marks.extend(points)
    if len(points) <= _MOST_NAMED:
        plot.marks.extend(numbered(points))
    else:
        legend = [Key(style, outcome, shape) for outcome, (style, shape) in _MARKS.items()]
    missing = len(ports) - sum(cell is not reference for cell, _, _ in figures)
    caption = f"Better is {'up' if has_labels else 'down'} and to the left."
    caption += f" Not drawn, for want of figures: {counted(missing, 'port')}." * (missing > 0)
    whose = f": {result.label(reference)}" * (len(result.references) > 1)
    return Chart(f"{'Accuracy' if has_labels else 'Distance'} against latency{whose}", plot, caption, legend)


def _percent(share: float) -> str:
    return percent(share).replace(".0%", "%")


def numbered(points: Sequence[Point]) -> list[Label]:
    """Numbers from 1. Points too close to label apart share one label, in which they are listed from left to right."""
    groups: list[list[tuple[int, Point]]] = []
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
