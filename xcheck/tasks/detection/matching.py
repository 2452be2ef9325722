"""One frame's boxes: pairs them one to one, and says what became of each."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xcheck.numerics.assignment import best_pairs
from xcheck.numerics.boxes import overlaps
from xcheck.records.errors import InputError
from xcheck.records.tensors import Array

BOX_KINDS, CROSSED = ("missed", "extra", "relabeled", "moved", "delta"), "crossed"
_SAME_CLASS_IOU, _OTHER_CLASS_IOU = 0.3, 0.5  # with less overlap, two boxes are not the same object
_MOST_WEAK_BOXES = 300  # below the threshold, as partners for those above it
_MOST_PAIRS = 2**22
# A short list, or one that ends on a sure box, may be full by chance, and would then excuse any box that is lost.
_SHORTEST_CUT_LIST, _HIGHEST_CUT = 10, 0.5
_SUPPRESSION_SLACK = 0.02


@dataclass(frozen=True)
class Boxes:
    """Best score first, without padding."""

    corners: Array  # n x 4: x1, y1, x2, y2
    scores: Array
    classes: Array
    is_full: bool = False  # they fill a list of fixed size, so more may have fallen off its end
    rows: Array = field(default_factory=lambda: np.zeros(0, int))  # where each was in the output

    def __len__(self) -> int:
        return len(self.scores)

    def best(self, count: int) -> "Boxes":
        is_full = self.is_full or count < len(self)
        return Boxes(self.corners[:count], self.scores[:count], self.classes[:count], is_full, self.rows[:count])

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in (self.corners, self.scores, self.classes))


@dataclass(frozen=True)
class Rules:
    iou: float = 0.9
    min_score: float = 0.25
    delta: float = 0.05
    suppression_iou: float | None = None  # known only where xcheck did the suppressing


class BoxMatch(NamedTuple):
    """A pair of boxes, or a box without a partner. It has no kind if the two agree."""

    a: int | None
    b: int | None
    iou: float
    kinds: tuple[str, ...]
    why: str = ""  # what a crossed box has crossed


def counting(boxes: Boxes, rules: Rules) -> int:
    """How many of the boxes reach the threshold. They come first."""
    # A float32 score that prints as the threshold may be just below it.
    return int(np.count_nonzero((boxes.scores >= rules.min_score * (1 - 1e-7)) & (boxes.scores > 0)))


def match(a: Boxes, b: Boxes, rules: Rules) -> list[BoxMatch]:
    """One outcome for every box that reaches the threshold, on either side."""
    count_a, count_b = counting(a, rules), counting(b, rules)
    if not count_a and not count_b:
        return []
    near_a, near_b = a.best(count_a + _MOST_WEAK_BOXES), b.best(count_b + _MOST_WEAK_BOXES)
    if len(near_a) * len(near_b) > _MOST_PAIRS:
        raise InputError(
            f"A frame holds {count_a:,} and {count_b:,} boxes, too many to match. Raise --min-score, or if "
            "they are not yet suppressed, record with --postprocess."
        )
    iou = overlaps(near_a.corners, near_b.corners)
    at_stake = np.add.outer(np.arange(len(near_a)) < count_a, np.arange(len(near_b)) < count_b, dtype=float)
    outcomes = []
    for i, j in best_pairs(_weights(near_a, near_b, iou, rules) * at_stake):
        kinds, overlap = _differences(a, i, b, j, iou[i, j], rules), float(iou[i, j])
        if i < count_a and j < count_b:
            outcomes.append(BoxMatch(i, j, overlap, kinds))
        elif not kinds:
            outcomes.append(BoxMatch(i, j, overlap, (CROSSED,), "the threshold"))
        elif kinds == ("delta",):
            outcomes.append(BoxMatch(i, j, overlap, ("missed" if i < count_a else "extra",)))
    for i in sorted(set(range(count_a)) - {outcome.a for outcome in outcomes}):
        why = _excuse(a, i, b, rules)
        outcomes.append(BoxMatch(i, None, 0, (CROSSED if why else "missed",), why))
    for j in sorted(set(range(count_b)) - {outcome.b for outcome in outcomes}):
        why = _excuse(b, j, a, rules)
        outcomes.append(BoxMatch(None, j, 0, (CROSSED if why else "extra",), why))
    return outcomes


def cut_off(boxes: Boxes) -> float:
    """The score below which a full list has no room; 0 for other lists."""
    is_cut = boxes.is_full and len(boxes) >= _SHORTEST_CUT_LIST
    return min(float(boxes.scores[-1]), _HIGHEST_CUT) if is_cut else 0.0


def _weights(a: Boxes, b: Boxes, iou: Array, rules: Rules) -> Array:
    """Pairs that agree come first, then those of one class, then the closest in place and score."""
    is_same_class = a.classes[:, None] == b.classes
    gap = np.abs(a.scores[:, None] - b.scores).clip(max=1)
    is_allowed = (iou > 0) & (iou >= np.where(is_same_class, _SAME_CLASS_IOU, _OTHER_CLASS_IOU).clip(max=rules.iou))
    agrees = is_same_class & (iou >= rules.iou) & (gap <= rules.delta)
    return np.asarray(is_allowed * (1 + 8 * agrees + is_same_class * 2 * iou + iou + (1 - gap)))


def _differences(a: Boxes, i: int, b: Boxes, j: int, iou: float, rules: Rules) -> tuple[str, ...]:
    found = {
        "relabeled": a.classes[i] != b.classes[j],
        "moved": iou < rules.iou,
        "delta": abs(a.scores[i] - b.scores[j]) > rules.delta,
    }
    return tuple(kind for kind, holds in found.items() if holds)


def _excuse(own: Boxes, index: int, other: Boxes, rules: Rules) -> str:
    """The limit that a change within tolerance would have taken this box across; empty if there is none."""
    lowest = own.scores[index] - rules.delta
    if lowest < rules.min_score:
        return "the threshold"
    if lowest <= cut_off(other):
        return "the end of a full list"
    if rules.suppression_iou is not None:
        is_rival = (other.classes == own.classes[index]) & (other.scores >= lowest)
        iou = overlaps(own.corners[index : index + 1], other.corners[is_rival])
        if (np.abs(iou - rules.suppression_iou) <= _SUPPRESSION_SLACK).any():
            return "the limit of suppression"
    return ""
