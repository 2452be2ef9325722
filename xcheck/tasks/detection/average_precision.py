"""COCO's mAP. pycocotools matches each frame's boxes; only its outcome is kept, so that any frames can be summed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xcheck.records.tensors import Array
from xcheck.tasks.score import PooledScore

_IOUS, _RECALLS = 10, np.linspace(0, 1, 101)  # COCO's: 0.5 to 0.95, and the points at which precision is read
# `frame` indexes a score's positions. Bit n of the last two is for the nth IoU.
FOUND = np.dtype([("frame", "i4"), ("class", "i4"), ("score", "f8"), ("right", "u2"), ("wrong", "u2")])
WANTED = np.dtype([("frame", "i4"), ("class", "i4")])
_BITS = 1 << np.arange(_IOUS, dtype=np.uint16)


def match_frame(frame: int, truths: Array, boxes: Array) -> tuple[Array, Array]:
    """Rows are x, y, width, height and class; then 1 for a crowd among `truths`, and the score among `boxes`."""
    from pycocotools.cocoeval import COCOeval

    wanted = np.array([(frame, index) for index in truths[truths[:, 5] == 0, 4]], WANTED)
    # `evaluate` prints, and silencing that would silence a server's other threads too. These are its steps.
    evaluation, found = COCOeval(iouType="bbox"), []
    for index in np.unique(boxes[:, 4]).astype(int).tolist():
        key = frame, index
        evaluation._gts[key] = _annotations(truths[truths[:, 4] == index], "iscrowd", "ignore")
        evaluation._dts[key] = _annotations(boxes[boxes[:, 4] == index], "score")
        evaluation.ious[key] = evaluation.computeIoU(*key)
        result = evaluation.evaluateImg(*key, (-np.inf, np.inf), evaluation.params.maxDets[-1])
        is_matched, counts = result["dtMatches"] > 0, ~result["dtIgnore"].astype(bool)
        outcomes = zip(result["dtScores"], _BITS @ (is_matched & counts), _BITS @ (~is_matched & counts))
        found += [(*key, *outcome) for outcome in outcomes]
    return np.array(found, FOUND), wanted


def _annotations(rows: Array, *keys: str) -> list[dict[str, Any]]:
    """The last value of each row goes under these `keys`."""
    return [
        {"id": number, "bbox": box, "area": box[2] * box[3], **dict.fromkeys(keys, last)}
        for number, (*box, _, last) in enumerate(rows.tolist(), 1)
    ]


@dataclass(frozen=True)
class AveragePrecision(PooledScore):
    metric = "map"

    positions: Array
    found: Array
    wanted: Array
    doubt: str | None

    def figures_of(self, frames: Array) -> dict[str, float]:
        classes, counts = np.unique(self.wanted["class"][frames[self.wanted["frame"]]], return_counts=True)
        if not len(classes):
            return {}
        found = self._ranked[frames[self._ranked["frame"]]]
        starts, ends = (np.searchsorted(found["class"], classes, side) for side in ("left", "right"))
        by_class = [_precisions(found[start:end], count) for start, end, count in zip(starts, ends, counts)]
        by_iou = np.mean(by_class, axis=0)
        return {"map": float(by_iou.mean()), "map50": float(by_iou[0])}

    @cached_property
    def _ranked(self) -> Array:
        return np.asarray(self.found[np.lexsort((-self.found["score"], self.found["class"]))])


def _precisions(found: Array, wanted: int) -> Sequence[float]:
    """One class's average precision at each IoU. `found` is best first."""
    right, wrong = (np.cumsum(found[field] & _BITS[:, None] != 0, axis=1) for field in ("right", "wrong"))
    precision = np.pad(right / np.maximum(right + wrong, 1), ((0, 0), (0, 1)))
    best_from = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    return [best[np.searchsorted(hits / wanted, _RECALLS)].mean() for best, hits in zip(best_from, right)]
