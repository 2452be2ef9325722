import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from xcheck.features.compare.result import Distances
from xcheck.features.illustrate.page import bin_counts, distance_chart
from xcheck.features.sweep.view import numbered
from xcheck.reports.html.plot import Line, Mark, Rect, fitting_axis, linear_axis, log_axis
from xcheck.tasks.drawing import heat_colors, largest_errors


def test_ticks_are_round():
    assert linear_axis([0, 87]).ticks == [0, 20, 40, 60, 80, 100]
    assert linear_axis([0, 2], least_step=1).ticks == [0, 1, 2]
    assert linear_axis([0.731, 0.752]).ticks == pytest.approx([0.73, 0.735, 0.74, 0.745, 0.75, 0.755])
    assert sorted(log_axis([0.003, 0, 0.7]).ticks) == pytest.approx([0.001, 0.01, 0.1, 1])
    assert log_axis([0.003, 0.7]).at(0.01) == pytest.approx(1 / 3)


@given(st.lists(st.floats(), max_size=5), st.sampled_from([linear_axis, log_axis, fitting_axis]))
def test_any_values_give_an_axis_that_keeps_their_order(values, make):
    axis = make(values)
    places = [axis.at(value) for value in sorted(value for value in values if not math.isnan(value))]
    assert all(0 <= low <= high <= 1 for low, high in itertools.pairwise([0, *places, 1]))
    assert 1 <= len(axis.marks()) <= 8


@given(st.lists(st.floats(min_value=0), min_size=1, max_size=20))
def test_every_finite_distance_is_drawn(values):
    chart = distance_chart(Distances("error", np.array(values), 0.01), "port", "")
    finite = [value for value in values if value < math.inf]
    bars = [mark for mark in chart.plot.marks if isinstance(mark, Rect)] if chart else []
    assert sum(int(bar.title.split()[-2]) for bar in bars) == (len(finite) if any(finite) else 0)


def test_frames_fall_on_their_side_of_the_threshold_and_a_stray_one_shows():
    values = np.concatenate([np.zeros(5), np.full(50_000, 1e-5), [0.5, np.nan]])
    chart = distance_chart(Distances("error", values, 0.01), "port", "")
    zeros, bulk, stray = (mark for mark in chart.plot.marks if isinstance(mark, Rect))
    (rule,) = (mark for mark in chart.plot.marks if isinstance(mark, Line))
    assert zeros.right < bulk.left < rule.x1 < stray.left
    assert (zeros.title, stray.top > 0.01) == ("0: 5 frames", True)
    assert "finite distance: 1 frame" in chart.caption
    assert bin_counts(np.array([0, 0.01, 1]), linear_axis([0, 1]))[[0, 1, -1]].tolist() == [0, 2, 1]


def test_close_points_share_a_label():
    points = [Mark(x, y, "", "", "") for x, y in ((0.31, 0.5), (0.3, 0.5), (0.3, 0.9))]
    assert sorted(label.text for label in numbered(points)) == ["2, 1", "3"]


@given(array_shapes(max_dims=4, max_side=30), st.data())
def test_a_map_keeps_the_largest_error(shape, data):
    b = np.zeros(shape)
    b.flat[data.draw(st.integers(0, b.size - 1))] = -3
    plane, _ = largest_errors(np.zeros(shape), b, 16)
    assert (plane.ndim, plane.max(), max(plane.shape) <= 16) == (2, 3, True)


def test_heat_gets_lighter_and_marks_what_is_not_finite():
    colors, peak = heat_colors(np.array([[0, 1, 2, 3, 4, np.inf]]))
    assert (np.diff(colors[0, :5] @ [0.2126, 0.7152, 0.0722]) > 0).all()
    assert (peak, colors[0, 5].tolist()) == (4, [0, 220, 255])
