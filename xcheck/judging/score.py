"""What a port gains or loses against ground truth, whatever the task."""

from xcheck.judging.pair import Pair
from xcheck.records.evidence import ScoreChange

__all__ = ["ScoreChange", "score_change"]


def score_change(pair: Pair) -> ScoreChange | None:
    """None without ground truth. A side that has none is scored with the other's."""
    return pair.measure().score_change
