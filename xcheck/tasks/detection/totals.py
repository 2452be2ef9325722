"""Figures over boxes: running totals, and a distance for yardsticks that takes none of the user's tolerances."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xcheck.numerics.precision import relative_precision
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array, TensorSpec
from xcheck.tasks.detection.matching import BOX_KINDS, CROSSED, Boxes, BoxMatch, Rules, counting, cut_off, match

_MOST_CROSSINGS_LISTED = 100
# Sums of how far boxes lie above the threshold. Noise loses a weak box, but not this much of a frame or of a class.
_BLANK_FRAME_SCORE, _LOST_CLASS_SCORE = 0.5, 0.75
SHIFTS = ("the left edge", "the top edge", "the right edge", "the bottom edge", "the score")
COUNTED = ("missed", "extra")
_MOST_BOXES = 100
_EVERY_BOX = Rules(min_score=0)
_LEAST_SHARE = 0.1  # of its score, that a lost box costs even at the end of a list


@dataclass
class BoxTotals:
    boxes: Counter[str] = field(default_factory=Counter)
    crossings: list[tuple[int, Boxes, Boxes, BoxMatch]] = field(default_factory=list)
    reach: tuple[float, float] = (0.0, 0.0)  # each side's largest coordinate
    iou_sum: float = 0.0
    worst_iou: float = 1.0
    score_delta: float = 0.0
    lowest_score: float = math.inf
    weakest_lost: float = math.inf  # the lowest score of a missed or extra box
    blank_frames: list[int] = field(default_factory=list)
    class_scores: defaultdict[float, float] = field(default_factory=lambda: defaultdict(float))  # of the reference
    port_classes: set[float] = field(default_factory=set)

    def add(self, a: Boxes, b: Boxes, outcomes: list[BoxMatch], rules: Rules, position: int) -> None:
        corners_a, corners_b = a.corners[: counting(a, rules)], b.corners[: counting(b, rules)]
        inverted = int((corners_a[:, 2:] < corners_a[:, :2]).any(axis=1).sum())
        self.boxes.update(a=len(corners_a), b=len(corners_b), inverted=inverted, unscored=int((b.scores == 0).sum()))
        self.reach = corners_a.max(initial=self.reach[0]), corners_b.max(initial=self.reach[1])
        self.lowest_score = min([self.lowest_score, *a.scores[-1:], *b.scores[-1:]])
        self._add_losses(a, b, rules, position)
        for outcome in outcomes:
            self.boxes.update(outcome.kinds)
            for kind, side, index in (("missed", a, outcome.a), ("extra", b, outcome.b)):
                if kind in outcome.kinds:
                    self.weakest_lost = min(self.weakest_lost, float(side.scores[index]))
            if CROSSED in outcome.kinds and len(self.crossings) < _MOST_CROSSINGS_LISTED:
                self.crossings.append((position, a, b, outcome))
            if outcome.a is not None and outcome.b is not None:
                self.score_delta = max(self.score_delta, float(abs(a.scores[outcome.a] - b.scores[outcome.b])))
                if not {"missed", "extra", CROSSED} & set(outcome.kinds):
                    self.boxes["paired"] += 1
                    self.iou_sum, self.worst_iou = self.iou_sum + outcome.iou, min(self.worst_iou, outcome.iou)

    def _add_losses(self, a: Boxes, b: Boxes, rules: Rules, position: int) -> None:
        margins = a.scores[: counting(a, rules)] - rules.min_score
        if not b.scores.any() and margins.sum() >= _BLANK_FRAME_SCORE:
            self.blank_frames.append(position)
        for index, margin in zip(a.classes.tolist(), margins.tolist()):
            self.class_scores[index] += margin
        self.port_classes.update(b.classes[: counting(b, rules)].tolist())

    def lost_classes(self) -> list[int]:
        """Those that the reference clearly shows, and the port never."""
        shown = {index for index, score in self.class_scores.items() if score >= _LOST_CLASS_SCORE}
        return sorted(int(index) for index in shown - self.port_classes)

    def metrics(self) -> dict[str, Any]:
        """Recall and precision take the reference as the truth, and leave crossed boxes out."""
        boxes, paired = self.boxes, self.boxes["paired"]
        found = paired - boxes["relabeled"]
        return {
            "reference_boxes": boxes["a"],
            "port_boxes": boxes["b"],
            **{kind: boxes[kind] for kind in (*BOX_KINDS, CROSSED)},
            "recall": found / total if (total := paired + boxes["missed"]) else None,
            "precision": found / total if (total := paired + boxes["extra"]) else None,
            "mean_iou": self.iou_sum / paired if paired else None,
            "worst_iou": self.worst_iou if paired else None,
            "max_score_delta": self.score_delta if paired or self.score_delta else None,
        }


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
