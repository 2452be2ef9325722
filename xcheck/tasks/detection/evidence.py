"""What a report shows of one frame's boxes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from xcheck.records.evidence import FrameEvidence
from xcheck.tasks.detection.matching import CROSSED, Boxes, BoxMatch
from xcheck.tasks.drawing import Drawing, DrawnBox

ClassNamer = Callable[[int], str | None]


def box_evidence(a: Boxes, b: Boxes, outcomes: Sequence[BoxMatch], name_of: ClassNamer) -> FrameEvidence:
    """Lines for the boxes that differ, crossings last; and every box with its status, for drawing."""
    lines, boxes_a, boxes_b = [], [], []
    for outcome in sorted(outcomes, key=lambda found: (CROSSED in found.kinds, -at_stake(a, b, found))):
        status = outcome.kinds[0] if outcome.kinds else "matched"
        in_a = None if outcome.a is None else _box(a, outcome.a, status, name_of)
        in_b = None if outcome.b is None else _box(b, outcome.b, status, name_of)
        boxes_a += [in_a] if in_a else []
        boxes_b += [in_b] if in_b else []
        if outcome.kinds:
            lines.append(_line(outcome, in_a, in_b))
    return FrameEvidence(lines=tuple(lines), details={"boxes_a": boxes_a, "boxes_b": boxes_b})


def box_drawing(evidence: FrameEvidence) -> Drawing:
    sides = [list(map(_drawn, evidence.details[key])) for key in ("boxes_a", "boxes_b")]
    return Drawing(boxes=sides, classes=[(box.index, box.name) for side in sides for box in side if box.is_flagged])


def _drawn(box: dict[str, Any]) -> DrawnBox:
    is_flagged = box["status"] not in ("matched", CROSSED)
    return DrawnBox(tuple(box["box"]), box["score"], box["class"], box["name"], box["status"], is_flagged)


def at_stake(a: Boxes, b: Boxes, outcome: BoxMatch) -> float:
    """How much score an outcome puts in question."""
    scores = [float(side.scores[at]) for side, at in ((a, outcome.a), (b, outcome.b)) if at is not None]
    is_same_object = len(scores) == 2 and "relabeled" not in outcome.kinds
    return max(scores) - (min(scores) * outcome.iou if is_same_object else 0)


def _box(boxes: Boxes, index: int, status: str, name_of: ClassNamer) -> dict[str, Any]:
    value = float(boxes.classes[index])
    return {
        "box": boxes.corners[index].tolist(),
        "score": float(boxes.scores[index]),
        "class": int(value) if value.is_integer() else value,
        "name": name_of(int(value)) if value.is_integer() else None,
        "status": status,
    }


def _line(outcome: BoxMatch, a: dict[str, Any] | None, b: dict[str, Any] | None) -> str:
    first = a or b or {}
    what = f"crossed {outcome.why}" if outcome.why else " ".join(outcome.kinds)
    text = f"{what}: {_class(first)} {first['score']:.2f}"
    if a and b:
        text += f" against {_class(b) + ' ' if 'relabeled' in outcome.kinds else ''}{b['score']:.2f}"
    if "moved" in outcome.kinds:
        text += f", IoU {outcome.iou:.2f}"
    return f"{text} at {place_of(first['box'])}"


def place_of(corners: Collection[float]) -> str:
    digits = 2 if max(map(abs, corners)) < 10 else 0
    return ",".join(f"{corner:.{digits}f}" for corner in corners)


def _class(box: dict[str, Any]) -> str:
    return str(box["name"] or f"class {box['class']:g}")
