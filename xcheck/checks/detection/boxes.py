"""One frame's boxes, and how much boxes overlap."""

from dataclasses import dataclass

import numpy as np

from xcheck.records.tensors import Array

_SAME_CORNER = 1e-6  # as a share of the largest coordinate: a few of float32's last places


@dataclass(frozen=True)
class Boxes:
    """Best score first, without padding."""

    corners: Array  # n x 4: x1, y1, x2, y2
    scores: Array
    classes: Array
    is_full: bool = False  # they fill a list of fixed size, so more may have fallen off its end

    def __len__(self) -> int:
        return len(self.scores)

    def best(self, count: int) -> "Boxes":
        return Boxes(self.corners[:count], self.scores[:count], self.classes[:count], self.is_full or count < len(self))

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in (self.corners, self.scores, self.classes))


def overlaps(a: Array, b: Array) -> Array:
    """The IoU of each box of `a` with each of `b`. Equal boxes have 1, even if they have no area."""
    a, b = a[:, None], b[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0)
    with np.errstate(all="ignore"):  # a broken port's corners may overflow, and then overlap nothing
        intersection = shared[..., 0] * shared[..., 1]
        union = _area(a) + _area(b) - intersection
        iou = np.divide(intersection, union, out=np.zeros_like(union), where=union > 0)
    is_same = (np.abs(a - b) <= _SAME_CORNER * np.abs(a).max(axis=-1, keepdims=True)).all(axis=-1)
    return np.where(is_same, 1.0, iou)


def _area(corners: Array) -> Array:
    sides = (corners[..., 2:] - corners[..., :2]).clip(0)
    return np.asarray(sides[..., 0] * sides[..., 1])
