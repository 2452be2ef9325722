"""A distance between two frames' boxes that has no steps at a threshold, for --calibrated and --baseline.

It takes none of the user's tolerances, so that one calibration serves every comparison.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from xcheck.checks.detection.boxes import Boxes
from xcheck.checks.detection.matching import Rules, cut_off, match
from xcheck.checks.precision import relative_precision
from xcheck.records.calibration import Scale
from xcheck.records.tensors import Array, TensorSpec

SHIFTS = ("the left edge", "the top edge", "the right edge", "the bottom edge", "the score")
COUNTED = ("missed", "extra")
_MOST_BOXES = 100
_EVERY_BOX = Rules(min_score=0)
_LEAST_SHARE = 0.1  # of its score, that a lost box costs even at the end of a list


class BoxDistance(NamedTuple):
    typical: float  # the share of all score that did not stay in place
    extreme: float  # the most that one box lost
    shifts: Array  # see SHIFTS; an edge's is a share of the box's size
    counts: Counter[str]  # the boxes, well above any threshold, that only one side has


@np.errstate(all="ignore")
def box_distance(a: Boxes, b: Boxes) -> BoxDistance:
    a, b = a.best(_MOST_BOXES), b.best(_MOST_BOXES)
    # Either side may have dropped boxes below a threshold of its own, and losing one just above that means little.
    threshold = min(Rules.min_score, *a.scores[-1:], *b.scores[-1:], 1)
    costs, total, shifts = [0.0], 0.0, np.zeros(len(SHIFTS))
    counts = Counter(dict.fromkeys(COUNTED, 0))
    for i, j, iou, kinds, _ in match(a, b, _EVERY_BOX):
        score_a, score_b = (0.0 if at is None else float(side.scores[at]) for side, at in ((a, i), (b, j)))
        high, low = max(score_a, score_b), min(score_a, score_b)
        total += high
        if i is None or j is None:
            # Only lists that are both full excuse a box at their end: a port may not have a shorter one.
            counts[COUNTED[i is None]] += high > max(Rules.min_score, min(cut_off(a), cut_off(b))) + Rules.delta
        if i is None or j is None or "relabeled" in kinds:
            costs.append(max(high - max(threshold, cut_off(a if i is None else b)), _LEAST_SHARE * high))
            continue
        costs.append(high - low * iou)
        size = np.tile(np.maximum(a.corners[i, 2:] - a.corners[i, :2], 1e-9), 2)
        shifts += [*(low * ((b.corners[j] - a.corners[i]) / size).clip(-1, 1)), score_b - score_a]
    return BoxDistance(sum(costs) / max(total, 1), max(costs), shifts / max(total, 1), counts)


def box_scale(reference: TensorSpec, port: TensorSpec) -> Scale:
    """The arguments are the outputs that hold the scores."""
    step = (reference.scale or 0) + 2 * (port.print_error + port.relative_print_error)
    # An IoU magnifies the rounding of a small box's corners.
    rounding = relative_precision(reference)
    floor = rounding + step / 2
    slices, extreme = tuple((name, 0, 1) for name in SHIFTS), "a box with a cost"
    return Scale("box distance", floor, 10 * rounding + step, floor, 1.0, slices=slices, extreme_measure=extreme)
