"""Boxes as rows of x1, y1, x2, y2, and then perhaps a score and a class."""

import numpy as np

from xcheck.records.tensors import Array

_SAME_CORNER = 1e-6  # as a share of the largest coordinate: a few of float32's last places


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


def suppressed(rows: Array, iou: float, most: int, *, across_classes: bool = False) -> Array:
    """Of rows that come best first, those that overlap no better one by more than `iou`."""
    kept: list[Array] = []
    while len(rows) and len(kept) < most:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        rivals = np.flatnonzero((rows[:, 5] == best[5]) | across_classes)
        rows = np.delete(rows, rivals[overlaps(best[None, :4], rows[rivals, :4])[0] > iou], axis=0)
    return np.array(kept).reshape(-1, rows.shape[1])
