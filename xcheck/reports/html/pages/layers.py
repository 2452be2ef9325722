"""The error at every layer, with the culprit marked."""

import itertools
import math

from xcheck.records.layers import Layer, LayerReport
from xcheck.reports.document import Table
from xcheck.reports.html.blocks import Chart, Folded, Key, Page, Part
from xcheck.reports.html.plot import Axis, Line, Plot, Point, linear_axis, log_axis
from xcheck.reports.views.layers import document
from xcheck.reports.words import MISSING, shorten

_DECADES, _MOST_POINTS = 8, 1500
_LEGEND = (Key("a", "total", "circle"), Key("b", "added by the layer", "diamond"), Key("bad", "bad layer", "cross"))


def page(report: LayerReport) -> Page:
    parts: list[Part] = list(document(report))
    if report.layers:
        first_table = next((place for place, part in enumerate(parts) if isinstance(part, Table)), len(parts) - 2)
        parts.insert(first_table, _chart(report))
        parts.insert(-1, Folded("Every layer", [_every_layer(report)]))
    return Page("layers", f"{report.b} against {report.a}", parts)


def _chart(report: LayerReport) -> Chart:
    layers, bad = report.layers, report.first_bad
    ticks = [tick for tick in linear_axis([0, len(layers)], least_step=1).ticks if 1 < tick <= len(layers)]
    across = Axis(0.5, len(layers) + 0.5, [1, *ticks])
    up = log_axis([error for layer in layers for error in (layer.error, layer.added or 0)], _percent, _DECADES)
    plot = Plot("layer", across.marks(), "error (log scale)", up.marks())
    if bad:
        plot.add_rule(across.at(bad.layer + 1), f"first bad: {shorten(bad.op_type or bad.b, 18)}")
    step = math.ceil(len(layers) / _MOST_POINTS)
    drawn = [(n, layer) for n, layer in enumerate(layers) if n % step == 0 or (bad and n == bad.layer)]
    totals = [(across.at(n + 1), _height(up, layer.error)) for n, layer in drawn]
    plot.marks.extend(Line(*start, *end, "a") for start, end in itertools.pairwise(totals))
    small = " small" * (len(drawn) > 60)
    for (n, layer), (x, y) in zip(drawn, totals):
        name = f"{n + 1}: {shorten(layer.b, 60)}"
        plot.marks.append(Point(x, y, f"a{small}", "circle", f"{name}, total {_percent(layer.error)}"))
        if layer.added is not None or layer.status == "bad":
            style, shape = ("bad", "cross") if layer.status == "bad" else (f"b{small}", "diamond")
            height = y if layer.added is None else _height(up, layer.added)
            plot.marks.append(Point(x, height, style, shape, f"{name}, added {_percent(layer.added)}"))
    caption = "Errors are shares of the reference tensor's size. Those below the scale lie on the axis."
    thinned = f" One layer in {step} is drawn." * (step > 1)
    return Chart("Error by layer", plot, caption + thinned, _LEGEND if bad else _LEGEND[:2])


def _height(axis: Axis, error: float) -> float:
    return axis.at(error) if math.isfinite(error) else 1.0


def _percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return MISSING if share is None else "not finite"
    return f"{share:,.0%}" if 0.1 <= share < 1e4 else f"{100 * share:.2g}%"


def _every_layer(report: LayerReport) -> Table:
    def row(place: int, layer: Layer) -> tuple[str, ...]:
        errors = map(_percent, (layer.inherited, layer.added, layer.error, layer.cost))
        return str(place), layer.op_type or MISSING, layer.a, layer.b, *errors, layer.status.replace("bad", "BAD")

    header = ("#", "op", f"in {report.a}", f"in {report.b}", "inherited", "added", "total", "cost", "")
    return Table(header, [row(*numbered) for numbered in enumerate(report.layers, 1)], right_aligned=(0, 4, 5, 6, 7))
