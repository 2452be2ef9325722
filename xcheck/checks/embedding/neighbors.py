"""Whether each frame keeps its nearest neighbors among the other frames."""

import math

import numpy as np

from xcheck.records.tensors import Array

_MOST_FRAMES, _MOST_VALUES = 2048, 2**22
_ROWS = 256  # of the table of similarities at a time
_TIE = 1e-9


class Neighbors:
    """Keeps an evenly spaced sample of the frames, so that memory and time are bounded."""

    def __init__(self, frames: int, width: int) -> None:
        self._room = max(3, min(_MOST_FRAMES, _MOST_VALUES // width))
        self._stride, self._seen = math.ceil(frames / self._room), 0
        self._a: list[Array] = []
        self._b: list[Array] = []

    def __len__(self) -> int:
        return len(self._a)

    def add(self, a: Array, b: Array) -> None:
        """One vector per frame."""
        chosen = slice(-self._seen % self._stride, None, self._stride)
        self._a += list(a[chosen].copy())
        self._b += list(b[chosen].copy())
        self._seen += len(a)

    def depth(self, wanted: int) -> int:
        """With most frames as neighbors, any two sets would overlap."""
        return min(wanted, max(len(self) - 1, 0) // 2)

    def overlap(self, wanted: int) -> float | None:
        """The share of B's nearest neighbors, by cosine, that are as near in A. None with too few frames."""
        if not (k := self.depth(wanted)):
            return None
        a, b, kept = _unit(np.array(self._a)), _unit(np.array(self._b)), 0
        for start in range(0, len(a), _ROWS):
            near_a, near_b = (side[start : start + _ROWS] @ side.T for side in (a, b))
            rows = np.arange(len(near_a))
            near_a[rows, start + rows] = near_b[rows, start + rows] = -np.inf
            bar = np.partition(near_a, -k, axis=1)[:, -k, None]
            chosen = np.argpartition(near_b, -k, axis=1)[:, -k:]
            kept += int(np.count_nonzero(np.take_along_axis(near_a, chosen, axis=1) >= bar - _TIE))
        return kept / (k * len(a))


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300))
