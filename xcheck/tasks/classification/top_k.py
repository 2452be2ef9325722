"""The kinds that two top-k lists can have: top1, order and delta. docs/comparing.md defines them.

A class that a stored list leaves out has a score between 0 and that list's last. Each rule is first tried on those
bounds, and the full outputs are read only for the frames that the bounds cannot settle.
"""

from typing import NamedTuple

import numpy as np

from xcheck.records.frames import NO_CLASS
from xcheck.records.tensors import Array
from xcheck.tasks.classification.class_lists import ClassLists

# More classes than this in first place, on one side only, is an output gone flat rather than a tie.
MOST_TIED = 5

Interval = tuple[Array, Array]


class Certainty(NamedTuple):
    """Per frame. What is sure is also possible."""

    sure: Array
    possible: Array


class TopK(NamedTuple):
    kinds: dict[str, Certainty]
    distance: Array  # the largest difference in a listed class


def compare_lists(a: ClassLists, b: ClassLists, k: int, delta: float | None, tie: float) -> TopK:
    """`delta` is None where a side has no probabilities. Frames that are not finite get no kind."""
    finite = a.is_finite & b.is_finite
    limit = (np.inf if delta is None else delta) + a.print_error + b.print_error
    top1 = _top1(a, b, tie, finite)
    # Most frames of a close pair list the same classes in the same order, and then only delta can flag them.
    distance = np.fmax.reduce(np.abs(a.scores[:, :k] - b.scores[:, :k]).T.copy(), axis=0)
    farthest = distance.copy()
    order = Certainty(np.zeros(len(finite), bool), np.zeros(len(finite), bool))
    rows = np.flatnonzero((a.classes[:, :k] != b.classes[:, :k]).any(axis=1) & finite)
    if len(rows):
        classes = np.concatenate([a.classes[rows, :k], b.classes[rows, :k]], axis=1)
        classes = np.where(classes == NO_CLASS, classes[:, :1], classes)
        in_a, in_b = a.bounds(rows, classes), b.bounds(rows, classes)
        for is_last_try in (False, True):
            distance[rows], farthest[rows] = _distance(in_a, in_b)
            order.sure[rows], order.possible[rows] = _order(in_a, in_b, tie, ~top1.sure[rows])
            is_open = (order.sure != order.possible)[rows] | ((distance > limit) != (farthest > limit))[rows]
            if is_last_try or not is_open.any() or not (a.has_vectors or b.has_vectors):
                break
            rows, classes = rows[is_open], classes[is_open]
            in_a, in_b = _tightened(a, rows, classes, in_a, is_open), _tightened(b, rows, classes, in_b, is_open)
    kinds = {
        "top1": top1,
        "order": Certainty(order.sure & ~top1.possible, order.possible),
        "delta": Certainty((distance > limit) & finite, (farthest > limit) & finite),
    }
    return TopK(kinds, np.where(finite & (delta is not None), distance, np.nan))


def check_every_score(result: TopK, a: ClassLists, b: ClassLists, rows: Array, delta: float) -> None:
    """Extends `delta` to all classes, in these frames."""
    limit = (delta + a.print_error + b.print_error)[rows]
    if a.has_vectors and b.has_vectors:
        parts = zip(a.every_score(rows), b.every_score(rows))
        nearest = farthest = np.concatenate([np.abs(x - y).max(axis=1) for (_, x), (_, y) in parts])
    else:
        classes = np.concatenate([a.classes[rows], b.classes[rows]], axis=1)
        classes = np.where(classes == NO_CLASS, classes[:, :1], classes)
        nearest, farthest = _distance(a.bounds(rows, classes), b.bounds(rows, classes))
        if a.width != a.scores.shape[1] or b.width != b.scores.shape[1]:
            farthest = np.fmax(farthest, np.fmax(a.last_score(rows), b.last_score(rows)))
    result.distance[rows] = np.fmax(result.distance[rows], nearest)
    result.kinds["delta"].sure[rows] |= nearest > limit
    result.kinds["delta"].possible[rows] |= farthest > limit


def _tightened(side: ClassLists, rows: Array, classes: Array, scores: Interval, keep: Array) -> Interval:
    low, high = scores[0][keep], scores[1][keep]
    loose = (low != high).any(axis=1)
    if side.has_vectors and loose.any():
        low[loose] = high[loose] = side.exact(rows[loose], classes[loose])
    return low, high


def _distance(a: Interval, b: Interval) -> Interval:
    nearest = np.maximum(a[0] - b[1], b[0] - a[1]).max(axis=1).clip(min=0)
    return nearest, np.maximum(a[1] - b[0], b[1] - a[0]).max(axis=1)


def _order(a: Interval, b: Interval, tie: float, wanted: Array) -> Certainty:
    sure, possible = np.zeros(len(wanted), bool), np.zeros(len(wanted), bool)
    sure[wanted] = _inverted(a[0][wanted], a[1][wanted], b[0][wanted], b[1][wanted], tie)
    loose = wanted & ~sure & ((a[0] != a[1]) | (b[0] != b[1])).any(axis=1)
    possible[loose] = _inverted(a[1][loose], a[0][loose], b[1][loose], b[0][loose], tie)
    return Certainty(sure, sure | possible)


def _inverted(a_winner: Array, a_loser: Array, b_winner: Array, b_loser: Array, tie: float) -> Array:
    """Whether some class beats another in A and loses to it in B, each judged by the given end of its interval."""
    a_winner, a_loser, b_winner, b_loser = (np.ascontiguousarray(x.T) for x in (a_winner, a_loser, b_winner, b_loser))
    found = np.zeros(a_winner.shape[1], bool)
    for winner in range(len(a_winner)):
        found |= ((a_winner[winner] - a_loser > tie) & (b_winner - b_loser[winner] > tie)).any(axis=0)
    return found


def _top1(a: ClassLists, b: ClassLists, tie: float, finite: Array) -> Certainty:
    (flat_a, maybe_flat_a), (flat_b, maybe_flat_b) = a.best_count(tie, MOST_TIED), b.best_count(tie, MOST_TIED)
    sure = (flat_a & ~maybe_flat_b) | (flat_b & ~maybe_flat_a)
    possible = (maybe_flat_a & ~flat_b) | (maybe_flat_b & ~flat_a)
    rows = np.flatnonzero((a.classes[:, 0] != b.classes[:, 0]) & finite & ~sure)
    best_a, best_b = (side.scores[rows, :1] - side.scores[rows] <= tie for side in (a, b))
    shared = np.zeros(len(rows), bool)
    for slot in np.flatnonzero(best_a.any(axis=0)):
        shared |= best_a[:, slot] & ((b.classes[rows] == a.classes[rows, slot, None]) & best_b).any(axis=1)
    rows = rows[~shared]
    is_open = (a.is_open(rows, tie) & (best_a[~shared].sum(axis=1) > 1)) | (
        b.is_open(rows, tie) & (best_b[~shared].sum(axis=1) > 1)
    )
    sure[rows[~is_open]] = True
    for row in rows[is_open].tolist():
        (set_a, whole_a), (set_b, whole_b) = a.best_set(row, tie), b.best_set(row, tie)
        if set_a.isdisjoint(set_b):
            possible[row], sure[row] = True, whole_a and whole_b
    return Certainty(sure & finite, (sure | possible) & finite)
