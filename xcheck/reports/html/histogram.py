"""The distribution of per-frame distances, against the threshold or the noise."""

import numpy as np

from xcheck.records.comparison import Distances
from xcheck.records.errors import counted
from xcheck.records.tensors import Array
from xcheck.reports.html.blocks import Chart, Key
from xcheck.reports.html.plot import Axis, Plot, Rect, Tick, fitting_axis, linear_axis
from xcheck.reports.words import number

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
