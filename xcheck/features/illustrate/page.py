"""A comparison's page: the verdict, the gates, the cause and the settings; then charts, and the worst frames."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xcheck.features.compare import view
from xcheck.features.compare.result import Comparison, Distances
from xcheck.features.explain.result import Explanation
from xcheck.features.explain.view import document as explanation_document
from xcheck.features.illustrate.cards import class_title, gallery
from xcheck.features.illustrate.likely_cause import likely_cause
from xcheck.features.verify.result import Verification
from xcheck.features.verify.view import answer
from xcheck.records.errors import counted
from xcheck.records.result import Result
from xcheck.records.tensors import Array
from xcheck.reports.document import Block, Commands, Headline, Paragraph, Table, is_empty
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Callout, Chart, Gallery, Key, Page, Part, Row
from xcheck.reports.html.plot import Axis, Plot, Rect, Tick, fitting_axis, linear_axis
from xcheck.reports.words import number, percent

_BINS = 40
_ZERO_ROOM = 0.12  # of a logarithmic axis, for the frames that match exactly
_LEAST_HEIGHT = 0.015  # so that one stray frame among 50,000 can be seen


def distance_chart(distances: Distances, port: str, yardstick: str) -> Chart | None:
    values = _finite(distances.values)
    noise = _finite(distances.yardstick)
    if not values.any() and not noise.any():
        return None
    both = np.concatenate([values, noise])
    positive = both[both > 0]
    axis = fitting_axis([positive.min(initial=np.inf), both.max(), distances.threshold or 0])
    start = _ZERO_ROOM if axis.is_log and len(positive) < len(both) else 0.0

    def at(value: float) -> float:
        return start + (1 - start) * axis.at(value) if value > 0 else 0.0

    series = {"b": bin_counts(values, axis), "a hollow": bin_counts(noise, axis)}
    heights = linear_axis([0, *(int(counts.max()) for counts in series.values())], least_step=1)
    ticks = [Tick(at(value), axis.words(value)) for value in axis.ticks if not start or value > axis.low]
    title = distances.measure + (" (log scale)" if axis.is_log else "")
    plot = Plot(title, [Tick(start / 4, "0")] * (start > 0) + ticks, "frames", heights.marks())
    legend = [Key("b", port)]
    if len(noise):
        plot.marks.append(Rect(at(noise.min()), max(at(noise.max()), start / 2, 0.005), 1, "band"))
        legend += [Key("a hollow", yardstick), Key("band", "its range")]
    for style, counts in series.items():
        plot.marks.extend(_bars(counts, axis, start, heights, style))
    if distances.threshold is not None:
        plot.add_rule(at(distances.threshold) or start * 0.75, f"threshold {number(distances.threshold)}")
    return Chart("Distance per frame", plot, _caption(values, len(distances.values)), legend)


def bin_counts(values: Array, axis: Axis) -> Array:
    """First the zeros that a logarithmic axis has no place for, then equal bins along the axis."""
    placed = values[values > 0] if axis.is_log else values
    counts, _ = np.histogram(np.clip(placed, axis.low, axis.high), _edges(axis))
    return np.concatenate([[len(values) - len(placed)], counts])


def _edges(axis: Axis) -> Array:
    return np.asarray((np.geomspace if axis.is_log else np.linspace)(axis.low, axis.high, _BINS + 1))


def _bars(counts: Array, axis: Axis, start: float, heights: Axis, style: str) -> list[Rect]:
    edges, places = _edges(axis).tolist(), np.linspace(start, 1, _BINS + 1).tolist()
    spans = [(0.0, start / 2, "0")]
    spans += [(places[n], places[n + 1], f"{number(edges[n])} to {number(edges[n + 1])}") for n in range(_BINS)]
    return [
        Rect(left, right, max(heights.at(count), _LEAST_HEIGHT), style, f"{span}: {counted(count, 'frame')}")
        for (left, right, span), count in zip(spans, counts.tolist())
        if count
    ]


def _finite(values: Array | None) -> Array:
    return np.zeros(0) if values is None else np.asarray(values[np.isfinite(values)], np.float64)


def _caption(values: Array, frames: int) -> str:
    sentences = (
        [f"The median is {number(np.median(values))}, and the worst {number(values.max())}."] if len(values) else []
    )
    if frames > len(values):
        sentences.append(f"Not drawn, for want of a finite distance: {counted(frames - len(values), 'frame')}.")
    return " ".join(sentences)


@dataclass(frozen=True)
class Illustrated(Result):
    """A comparison with all that its page needs from the repo and from the models."""

    comparison: Comparison
    gallery: Gallery
    cause: Explanation | None


def illustrate(
    result: Comparison, *, frames: int | None = None, cause: bool = True, inputs: bool = True, rerun: bool = True
) -> Illustrated:
    """`frames` limits the gallery, `cause` looks for one, `rerun` lets that run models, `inputs` allows thumbnails."""
    found = likely_cause(result, rerun=rerun) if cause and not isinstance(result, Verification) else None
    return Illustrated(result, gallery(result, result.flagged[:frames], inputs=inputs), found)


def page(illustrated: Illustrated) -> Page:
    result, found = illustrated.comparison, illustrated.cause
    headline, reasons, gates, settings, statistics, *outputs = view.summary(result)
    chart = distance_chart(result.distances, result.b.label, result.noise.yardstick if result.noise else "")
    is_verified = isinstance(result, Verification)
    parts: list[Part] = [
        *(answer(result) if isinstance(result, Verification) else (headline, reasons)),
        Row([_titled(_default_gates(result) if is_empty(gates) else gates, "Gates"), *_causes(found)]),
        _titled(settings, "What differs" if result.differences else "Side by side"),
        statistics,
        Row([*filter(None, [chart]), _class_changes(result), *(_titled(table, "Metrics") for table in outputs)]),
        illustrated.gallery,
        Commands(result.next_steps),
    ]
    return Page("verify" if is_verified else "compare", f"{result.b.label} against {result.a.label}", parts)


def _titled(block: Block, title: str) -> Block:
    return dataclasses.replace(block, title=title) if isinstance(block, Table) else block


def _default_gates(result: Comparison) -> Table:
    """The terminal leaves these out, since the headline says as much."""
    rows = [(gate.name, number(gate.value), f"at most {number(gate.limit)}", gate.status) for gate in result.gates]
    return Table(("gate", "value", "limit", "result"), rows)


def _causes(found: Explanation | None) -> Iterator[Callout]:
    """A callout for each finding: its headline, and the evidence and the fix that follow that."""
    blocks = explanation_document(found) if found else []
    for place, block in enumerate(blocks):
        if isinstance(block, Headline):
            details = [detail for detail in blocks[place + 1 : place + 3] if isinstance(detail, Paragraph)]
            yield Callout(block.text, details)


def _class_changes(result: Comparison) -> Bars:
    statistics, a, b = result.statistics, result.a.label, result.b.label
    rows = [
        BarRow(
            class_title(change.index, change.name),
            [
                Bar(count / change.frames, percent(count / change.frames), style)
                for count, style in ((change.a, "a"), (change.b, "b"))
            ],
            f"{change.b - change.a:+,} of {change.frames:,}",
        )
        for change in (statistics.hardest_hit if statistics else ())
    ]
    if statistics and statistics.accuracy_change is None:
        caption = f"There are no labels, so this is the share of the frames that {a} puts in a class which stay there."
        return Bars(("class", a, b, "frames"), rows, "Agreement by class", caption)
    return Bars(("class", a, b, "frames"), rows, "Accuracy by class", "Top-1 of the classes that lost the most frames.")
