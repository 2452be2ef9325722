"""Running figures over all frames' boxes."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from xcheck.checks.detection.boxes import Boxes
from xcheck.checks.detection.matching import BOX_KINDS, CROSSED, Outcome, Rules, counting

_MOST_CROSSINGS_LISTED = 100
# Sums of how far boxes lie above the threshold. Noise loses a weak box, but not this much of a frame or of a class.
_BLANK_FRAME_SCORE, _LOST_CLASS_SCORE = 0.5, 0.75


@dataclass
class BoxTotals:
    boxes: Counter[str] = field(default_factory=Counter)
    crossings: list[tuple[int, Boxes, Boxes, Outcome]] = field(default_factory=list)
    reach: tuple[float, float] = (0.0, 0.0)  # each side's largest coordinate
    iou_sum: float = 0.0
    worst_iou: float = 1.0
    score_delta: float = 0.0
    lowest_score: float = math.inf
    weakest_lost: float = math.inf  # the lowest score of a missed or extra box
    blank_frames: list[int] = field(default_factory=list)
    class_scores: defaultdict[float, float] = field(default_factory=lambda: defaultdict(float))  # of the reference
    port_classes: set[float] = field(default_factory=set)

    def add(self, a: Boxes, b: Boxes, outcomes: list[Outcome], rules: Rules, position: int) -> None:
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
