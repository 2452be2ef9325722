"""One output of A against its partner in B, vector by vector and by each frame's neighbors."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xcheck.numerics.precision import relative_precision
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array, TensorSpec

_MOST_FRAMES, _MOST_VALUES = 2048, 2**22
_ROWS = 256  # of the table of similarities at a time
_TIE = 1e-9
_HARMLESS_GROWTH = 0.005  # of a vector's length; quantizers differ by that much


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


def vector_length(spec: TensorSpec) -> int:
    """The last axis that is not 1; 0 if there is none, or if it varies."""
    return next((size or 0 for size in reversed(spec.shape) if size != 1), 0)


@np.errstate(all="ignore")
def common_cosine(vectors: Array) -> float:
    """The mean cosine between different vectors, which is near 1 where they share a large offset."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    units = units[np.isfinite(units).all(axis=1)]
    if len(units) < 2:
        return 0.0
    return 1 - float(units.var(axis=0, ddof=1).sum())


@dataclass(frozen=True)
class Vectors:
    """Each array is frames x positions, and NaN where a position is masked, not finite, or zero on both sides."""

    cosine: Array
    norm_a: Array
    norm_b: Array
    error: Array  # the length of the difference
    nonfinite: Array  # per frame

    @classmethod
    def of(cls, a: Array, b: Array) -> "Vectors":
        """From frames x positions x width, with masked positions set to zero."""
        norm_a, norm_b, error = (np.sqrt(np.einsum("fpw,fpw->fp", x, x)) for x in (a, b, b - a))
        nonfinite = ~np.isfinite(norm_a + norm_b).all(axis=1)
        norms = norm_a * norm_b
        cosine = np.divide(np.einsum("fpw,fpw->fp", a, b), norms, out=np.zeros_like(norms), where=norms > 0)
        cosine = np.where(error == 0, 1, cosine.clip(-1, 1))
        unknown = np.where((norm_a + norm_b > 0) & ~nonfinite[:, None], 0, np.nan)
        return cls(cosine + unknown, norm_a + unknown, norm_b + unknown, error + unknown, nonfinite)

    @property
    def is_compared(self) -> Array:
        return np.asarray(np.isfinite(self.cosine).any(axis=1))

    @property
    def worst_cosine(self) -> Array:
        return np.asarray(np.fmin.reduce(self.cosine, axis=1, initial=np.nan))

    @property
    def growth(self) -> Array:
        """B's length over A's, less 1. It is 1 where only A is zero."""
        return np.asarray((self.norm_b - self.norm_a) / self._size)

    @property
    def worst_growth(self) -> Array:
        return np.asarray(np.fmax.reduce(np.abs(self.growth), axis=1, initial=np.nan))

    def noise(self) -> tuple[Array, Array, Array]:
        """Per frame: the mean and the largest relative error, and the mean growth."""
        relative, counts = self.error / self._size, np.isfinite(self.cosine).sum(axis=1)
        largest = np.fmax.reduce(relative, axis=1, initial=np.nan)
        return np.nansum(relative, axis=1) / counts, largest, np.nansum(self.growth, axis=1) / counts.clip(1)

    @property
    def _size(self) -> Array:
        return np.where(self.norm_a > 0, self.norm_a, self.norm_b)


class VectorTotals:
    def __init__(self, a: TensorSpec, b: TensorSpec, frames: int) -> None:
        self.a, self.b, self.width = a, b, vector_length(a)
        self.neighbors = Neighbors(frames, self.width)
        self.empty_frames = 0  # in which there was nothing to compare
        self._sums = np.zeros(4)
        self._worst_cosine, self._worst_growth = 1.0, 0.0

    def add(self, a: Array, b: Array, found: Vectors) -> None:
        self.empty_frames += int(np.count_nonzero(~found.is_compared & ~found.nonfinite))
        self._sums += [np.nansum(x) for x in (np.isfinite(found.cosine), found.cosine, found.norm_a, found.norm_b)]
        self._worst_cosine = float(np.fmin.reduce(found.worst_cosine, initial=self._worst_cosine))
        self._worst_growth = float(np.fmax.reduce(found.worst_growth, initial=self._worst_growth))
        # A sum over positions points where their mean does.
        self.neighbors.add(a.sum(axis=1)[found.is_compared], b.sum(axis=1)[found.is_compared])

    def metrics(self, neighbors: int) -> dict[str, Any]:
        count, cosine, norm_a, norm_b = self._sums.tolist()
        if not count:
            return {}
        return {
            "vectors": int(count),
            "worst_cosine": self._worst_cosine,
            "mean_cosine": cosine / count,
            "norm_ratio": norm_b / norm_a if norm_a else None,
            "max_norm_error": self._worst_growth,
            "neighbor_overlap": self.neighbors.overlap(neighbors),
            "neighbors": self.neighbors.depth(neighbors),
            "neighbor_frames": len(self.neighbors),
        }

    def scale(self) -> Scale:
        count, _, norm_a, _ = self._sums.tolist()
        step = (self.a.scale or 0) + 2 * self.b.print_error
        floor = relative_precision(self.a) + self.b.relative_print_error
        floor += step / 2 * self.width**0.5 * count / norm_a if norm_a else 0
        bias_floor, slices = max(floor, _HARMLESS_GROWTH), (("the norm", 0, 1),)
        return Scale("relative error", floor, 2 * floor, bias_floor, slices=slices, extreme_measure="a relative error")
