import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xcheck.features.sweep.result import Cell, Sweep, marked, undominated
from xcheck.records.experiment import Accuracy


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=12))
def test_the_front_is_what_no_other_row_beats(rows):
    expected = [not any(other != row and all(map(int.__le__, other, row)) for other in rows) for row in rows]
    assert undominated(np.array(rows, float)).tolist() == expected


def test_marks_weigh_quality_against_each_cost():
    def cell(name, verdict, top1, distance, latency, arena=None):
        figures = {"distance": distance, "latency_ms": latency, "size_bytes": 9, "arena_bytes": arena}
        return Cell(name, "complete", verdict, accuracy=Accuracy(top1), **figures)

    cells = marked(
        [
            cell("accurate", "pass", 0.9, 0.01, 5),
            cell("further", "pass", 0.9, 0.02, 5),
            cell("quick", "pass", 0.8, 0.1, 2),
            cell("reckless", "fail", 0.5, 0.4, 1),
            cell("slow", "pass", 0.8, 0.1, 3),
            cell("small", "pass", 0.8, 0.1, 3, arena=4),
            Cell("broken", "failed"),
        ]
    )
    assert [cell.name for cell in cells if cell.best_trade_off] == ["accurate", "quick", "reckless", "small"]
    assert [cell.name for cell in cells if cell.fastest] == ["quick"]


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [
        (["pass", "unavailable"], 0),
        (["pass", "inconclusive"], 3),
        (["inconclusive", "fail", "pass"], 1),
        (["fail", "timeout"], 4),
        (["pass", "blocked"], 4),
        (["unavailable"], 3),
    ],
)
def test_a_sweep_exits_with_its_worst_cell(outcomes, status):
    verdicts = ("pass", "fail", "inconclusive")
    cells = tuple(Cell("port", "complete", each) if each in verdicts else Cell("port", each) for each in outcomes)
    assert Sweep("a.toml", cells, (Cell("reference", "complete"),), "a.db").exit_status == status
