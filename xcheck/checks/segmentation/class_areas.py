"""How many pixels each class has on each side, and on both."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xcheck.records.tensors import Array

LEAST_PIXELS = 4  # fewer than this flip in a healthy float port, where two classes nearly tie
_MOST_DIRECT_CLASSES = 4096
_LOST_FRAMES, _LOST_PIXELS = 3, 256  # a class that the reference shows this often, or this large, is no speck


class Areas(NamedTuple):
    """Of one frame, for each class that either side shows."""

    classes: Array
    a: Array
    b: Array
    both: Array

    @classmethod
    def of(cls, a: Array, b: Array) -> "Areas":
        a, b = a.ravel(), b.ravel()
        highest = max(a.max(initial=0), b.max(initial=0))
        if min(a.min(initial=0), b.min(initial=0)) >= 0 and highest < _MOST_DIRECT_CLASSES:
            classes = np.arange(highest + 1)
        else:
            classes, both = np.unique(np.concatenate([a, b]), return_inverse=True)
            a, b = both[: len(a)], both[len(a) :]
        counts = [np.bincount(pixels, minlength=len(classes)) for pixels in (a, b, a[a == b])]
        is_shown = counts[0] + counts[1] > 0
        return cls(classes[is_shown], *(count[is_shown] for count in counts))

    @property
    def union(self) -> Array:
        return np.asarray(self.a + self.b - self.both)

    @property
    def agreement(self) -> float:
        return float(self.both.sum() / self.a.sum()) if len(self.a) else 1.0

    def failing(self, least_iou: float) -> Array:
        """The places of the classes that overlap too little, the worst first."""
        iou = self.both / self.union
        found = np.flatnonzero((iou < least_iou) & (self.union - self.both >= LEAST_PIXELS))
        return np.asarray(found[np.lexsort((-self.union[found], iou[found]))])


class AreaTotals:
    def __init__(self) -> None:
        self.a, self.b, self.both, self._frames = (Counter[int]() for _ in range(4))
        self._worst_agreement = 1.0

    def add(self, areas: Areas) -> None:
        classes = areas.classes.tolist()
        for total, counts in ((self.a, areas.a), (self.b, areas.b), (self.both, areas.both)):
            total.update(dict(zip(classes, counts.tolist())))
        self._frames.update(areas.classes[areas.a >= LEAST_PIXELS].tolist())
        self._worst_agreement = min(self._worst_agreement, areas.agreement)

    def lost_classes(self) -> list[int]:
        """Those that the reference clearly shows, and the port never."""
        return [
            index
            for index in sorted(self.a)
            if not self.b[index] and (self._frames[index] >= _LOST_FRAMES or self.a[index] >= _LOST_PIXELS)
        ]

    def metrics(self, title: Callable[[int], str]) -> dict[str, Any]:
        if not self.a:
            return {}
        ious = {i: self.both[i] / (self.a[i] + self.b[i] - self.both[i]) for i in sorted(self.a)}
        worst = min(ious, key=lambda index: ious[index])
        return {
            "pixel_agreement": self.both.total() / self.a.total(),
            "worst_agreement": self._worst_agreement,
            "mean_iou": sum(ious.values()) / len(ious),
            "worst_iou": ious[worst],
            "worst_class": title(worst) if ious[worst] < 1 else None,
            "classes": [
                {"class": index, "name": title(index), "iou": iou, "a": self.a[index], "b": self.b[index]}
                for index, iou in ious.items()
            ],
        }
