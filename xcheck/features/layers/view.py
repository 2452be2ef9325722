"""The layers as a document, and as a page with the error at each."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence

from xcheck.features.layers.result import BadLayer, Layer, LayerReport
from xcheck.records.errors import counted, some
from xcheck.reports.document import Block, Bullets, Commands, Document, Headline, Paragraph, Table
from xcheck.reports.html.blocks import Chart, Folded, Key, Page, Part
from xcheck.reports.html.plot import Axis, Line, Mark, Plot, linear_axis, log_axis
from xcheck.reports.words import MISSING, shorten

_NEIGHBORS, _COSTLIEST, _NAME_WIDTH = 2, 8, 44
_EXACT = 1e-5  # below this, no layer costs anything worth ranking
_LEGEND = "Added is the layer's own error, on the same inputs."
_COST_LEGEND = " Cost is what that alone does to the outputs."
_DECADES, _MOST_POINTS = 8, 1500
_CHART_LEGEND = (
    Key("a", "total", "circle"),
    Key("b", "added by the layer", "diamond"),
    Key("bad", "bad layer", "cross"),
)


def document(report: LayerReport) -> Document:
    body = _bad_layer(report, report.first_bad) if report.first_bad else _no_bad_layer(report)
    return [*body, Bullets([*_coverage(report), *report.notes]), Commands(list(_next_steps(report)))]


def _bad_layer(report: LayerReport, bad: BadLayer) -> Iterator[Block]:
    layer = report.layers[bad.layer]
    if bad.side == "a":
        yield Headline(f"The reference is at fault: {' '.join(filter(None, (bad.op_type, bad.a)))}", "fail")
    else:
        yield Headline(f"First bad layer: {' '.join(filter(None, (bad.op_type, bad.b)))}", "fail")
    sentences = [f"{bad.reason[0].upper()}{bad.reason[1:]}."]
    if bad.a != bad.b and bad.side == "b":
        sentences.append(f"In {report.a} it is {' '.join(filter(None, (bad.op_type_a, bad.a)))}.")
    if bad.fused:
        ops = " + ".join(layer.ops_b)
        sentences.append(f"It goes wrong only while the runtime is free to optimize {ops}: exposing tensors cures it.")
    if not bad.exact and (ops_between := layer.ops_b or layer.ops_a):
        sentences.append(f"The fault may be in any op since the last paired tensor: {some(ops_between, 8)}.")
    yield Paragraph(" ".join(sentences))
    yield Paragraph(f"Fix: {bad.fix}")
    yield from _input_differences(report)
    first = max(bad.layer - _NEIGHBORS, 0)
    if layer.cost is None or bad.side == "a":
        yield _table(report, report.layers[first : bad.layer + _NEIGHBORS + 1], "")
    else:
        yield _table(report, report.costliest()[:_COSTLIEST], "Layers that cost the most")
    if later := [other.b for other in report.layers[bad.layer + 1 :] if other.status == "bad"]:
        yield Paragraph(f"{counted(len(later), 'later layer')} also bad: {some(map(_short, later), 3)}.")
    if report.extracted:
        yield Paragraph(f"Wrote the op, its inputs and its expected outputs to {report.extracted}.")


def _no_bad_layer(report: LayerReport) -> Iterator[Block]:
    checked = counted(len(report.layers), "layer")
    if report.verdict == "inputs-differ":
        yield Headline(f"The inputs differ. Given those, none of {checked} is bad", "fail")
        yield from _input_differences(report)
        return
    if report.verdict == "unknown":
        yield Headline(f"No bad layer found among {checked}, but not everything could be checked", "inconclusive")
    else:
        yield Headline(f"No bad layer: precision explains what each of {checked} adds", "pass")
    costly = [layer for layer in report.costliest()[:_COSTLIEST] if (layer.added or 0) > _EXACT]
    yield _table(report, costly, "Layers that cost the most")


def _input_differences(report: LayerReport) -> Iterator[Block]:
    for found in report.input_differences:
        how = f": it has {found.how}" if found.how else ""
        seen = "is" if found.b else "was not dumped, but its first layer shows it to be"
        distance = "unlike" if found.error is None else f"{_share(found.error)} off"
        yield Paragraph(f"The input of {report.b} {seen} {distance} that of {report.a}{how}.")


def _table(report: LayerReport, layers: Sequence[Layer], title: str) -> Table:
    has_costs = any(layer.cost is not None for layer in layers)
    rows = [
        (
            str(report.layers.index(layer) + 1),
            layer.op_type or MISSING,
            _short(layer.b),
            *map(_share, (layer.inherited, layer.added, layer.error)),
            _share(layer.cost) if has_costs else layer.status.replace("bad", "BAD"),
        )
        for layer in layers
    ]
    header = ("#", "op", "tensor", "inherited", "added", "total", "cost" * has_costs)
    return Table(header, rows, title, _LEGEND + _COST_LEGEND * has_costs, (0, 3, 4, 5, 6))


def _coverage(report: LayerReport) -> Iterator[str]:
    yield f"Paired {counted(len(report.layers), 'tensor')} on {counted(len(report.frames), 'frame')}."
    for side, label in (("a", report.a), ("b", report.b)):
        loose = [tensor for tensor in report.unpaired if tensor.side == side]
        if inner := sum(tensor.checked for tensor in loose):
            yield f"Unpaired in {label}, but checked as part of a later layer: {counted(inner, 'tensor')}."
        if unchecked := [_short(tensor.tensor) for tensor in loose if not tensor.checked]:
            yield f"Unpaired in {label}, and not checked: {some(unchecked, 3)}."
    change = report.exposure_change
    if report.exposure_changed_outputs:
        yield f"Exposing the tensors changed the outputs ({_share(change)})."
    elif change is not None and change > _EXACT:
        yield f"Exposing the tensors moved the outputs by {_share(change)}, too little to hide a fault."
    elif change is not None:
        yield "Exposing the tensors did not change the outputs."


def _next_steps(report: LayerReport) -> Iterator[str]:
    bad = report.first_bad
    if bad and bad.cause == "coarse-quantization" and bad.nodes:
        yield shlex.join(["xcheck", "build", "MODEL", "quantize", "--data", "DATA", "--exclude", ",".join(bad.nodes)])
    elif bad and not report.extracted and bad.op_type:
        yield shlex.join(["xcheck", "layers", report.a, report.b, "--extract", "bad-layer"])
    if report.verdict != "sound":
        yield shlex.join(["xcheck", "explain", report.a, report.b])


def _short(name: str) -> str:
    """Converters put what tells names apart at their end."""
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]


def _share(value: float | None) -> str:
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0%}" if value >= 0.1 else f"{100 * value:.2g}%" if value >= _EXACT / 10 else "0%"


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
        plot.marks.append(Mark(x, y, f"a{small}", "circle", f"{name}, total {_percent(layer.error)}"))
        if layer.added is not None or layer.status == "bad":
            style, shape = ("bad", "cross") if layer.status == "bad" else (f"b{small}", "diamond")
            height = y if layer.added is None else _height(up, layer.added)
            plot.marks.append(Mark(x, height, style, shape, f"{name}, added {_percent(layer.added)}"))
    caption = "Errors are shares of the reference tensor's size. Those below the scale lie on the axis."
    thinned = f" One layer in {step} is drawn." * (step > 1)
    return Chart("Error by layer", plot, caption + thinned, _CHART_LEGEND if bad else _CHART_LEGEND[:2])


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
