"""How alike the tensors of two sides are, in whichever layout makes them most alike."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from xcheck.features.layers.sides import Point, Side
from xcheck.numerics.errors import TINY
from xcheck.records.tensors import Array

_SKETCH = 4096
_SMALLEST_MAP = 64
_LARGEST = 1e18
# Distances run from 0 for equal tensors to about 1 for unrelated ones. Below this they differ only by rounding.
TIE = 1e-5
SAME = "same"

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """B holds A's tensor with A's axis `source` moved to `target`. A flat tensor is first folded into `rows`."""

    name: str = SAME
    source: int = 0
    target: int = 0
    rows: int = 0

    def folded(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (shape[0], self.rows, math.prod(shape[1:]) // self.rows) if self.rows else tuple(shape)

    def moved(self, items: Sequence[T]) -> list[T]:
        """Sizes or coordinates, in B's order."""
        arranged = list(items)
        arranged.insert(self.target % len(items), arranged.pop(self.source))
        return arranged

    def shape_in_b(self, shape: Sequence[int]) -> list[int]:
        return self.moved(self.folded(shape))

    def to_a(self, values: Array, shape: Sequence[int]) -> Array:
        moved = np.moveaxis(values.reshape(self.shape_in_b(shape)), self.target, self.source)
        return np.ascontiguousarray(moved).reshape(shape)

    def to_b(self, values: Array, shape: Sequence[int]) -> Array:
        return np.moveaxis(values.reshape(self.folded(values.shape)), self.source, self.target).reshape(shape)


@lru_cache(maxsize=4096)
def layouts(a: tuple[int, ...], b: tuple[int, ...]) -> list[Layout]:
    """For tensors of these shapes: the layouts that fit B's, or all of them where it is flat."""
    options = [Layout()]
    if len(a) == 2 and a[1] >= _SMALLEST_MAP:  # a flat dump, with any number of channels
        sides = (size for size in range(2, math.isqrt(a[1]) + 1) if a[1] % size == 0)
        rows = sorted({count for size in sides for count in (size, a[1] // size)})
        return options + [Layout("transposed", 1, -1, count) for count in rows]
    if len(_long(a)) < 2:
        return options
    # Axis 1 is the batch, unless a dump has dropped it.
    for first in (2, 1) if len(a) == 4 and a[1] > 1 else (2,) if len(a) >= 4 else ():
        options += [Layout("channels-last", first, -1), Layout("channels-first", -1, first)]
    return [layout for layout in options if _long(layout.shape_in_b(a)) == _long(b)] or options


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape[1:] if size != 1]


@lru_cache(maxsize=256)
def _places(shape: tuple[int, ...], layout: Layout) -> Array:
    """Where a fixed sample of A's elements lies in a flat tensor of that layout."""
    size = math.prod(shape)
    chosen = np.arange(size) if size <= _SKETCH else np.random.default_rng(0).integers(size, size=_SKETCH)
    coordinates = layout.moved(np.unravel_index(chosen, layout.folded(shape)))
    return np.asarray(np.ravel_multi_index(coordinates, layout.shape_in_b(shape)))


def sketch(values: Array, shape: tuple[int, ...], layout: Layout) -> Array:
    sample = np.ravel(values)[_places(shape, layout)].astype(np.float64)
    return np.asarray(np.clip(np.where(np.isfinite(sample), sample, 0), -_LARGEST, _LARGEST))


class _Sketches:
    """Those of B's tensors of one size, in each layout that a tensor of A's shape could have there."""

    def __init__(self, b: Side, points: Sequence[Point], shape: tuple[int, ...]) -> None:
        self.keys = [(point, layout) for point in points for layout in layouts(shape, point.shape)]
        rows = []
        for point in points:
            values = b.values(point)
            rows += [sketch(values, shape, layout) for layout in layouts(shape, point.shape)]
        self._rows = np.stack(rows)
        self._means = self._rows.mean(axis=1)
        self._rows -= self._means[:, None]
        self._variances = np.mean(self._rows**2, axis=1)
        self._unscaled = np.array([b.lacks_scale(point) for point, _ in self.keys])

    def distances(self, own: Array) -> list[float]:
        """For integers without a scale, only the correlation counts."""
        mean, variance = own.mean(), own.var()
        covariances = self._rows @ (own - mean) / own.size
        squares = variance + self._variances - 2 * covariances + (self._means - mean) ** 2
        scaled = squares / (variance + self._variances + 1e-4 * mean**2 + TINY)
        unscaled = 1 - covariances / (np.sqrt(variance * self._variances) + TINY)
        found: list[float] = np.sqrt(np.maximum(np.where(self._unscaled, unscaled, scaled), 0)).tolist()
        return found


class Likeness:
    """Distances between all tensors of equal size, as each side computed them."""

    def __init__(self, a: Side, b: Side) -> None:
        self._b = b
        self._by_size: dict[int, list[Point]] = defaultdict(list)
        self._sketches: dict[tuple[int, ...], _Sketches] = {}
        for point in b.points:
            self._by_size[point.size].append(point)
        self._by_layout = {point: self.measure(point, a.values(point)) for point in a.points}
        self._found: dict[Point, dict[Point, float]] = defaultdict(dict)
        for point, others in self._by_layout.items():
            for other, distances in others.items():
                self._found[point][other] = self._found[other][point] = min(distances.values())

    def candidates(self, a: Point) -> list[Point]:
        return self._by_size[a.size]

    def measure(self, a: Point, values: Array) -> dict[Point, dict[Layout, float]]:
        """To each candidate in each layout, from values of `a` that the caller gives."""
        found: dict[Point, dict[Layout, float]] = {other: {} for other in self.candidates(a)}
        if found:
            if a.shape not in self._sketches:
                self._sketches[a.shape] = _Sketches(self._b, self.candidates(a), a.shape)
            theirs = self._sketches[a.shape]
            for (other, layout), distance in zip(theirs.keys, theirs.distances(sketch(values, a.shape, Layout()))):
                found[other][layout] = distance
        return found

    def by_layout(self, a: Point, b: Point) -> dict[Layout, float]:
        return self._by_layout[a][b]

    def distance(self, first: Point, second: Point) -> float:
        return self._found[first].get(second, math.inf)

    def nearest(self, point: Point, excluding: Container[Point] = ()) -> float:
        """The distance to the most alike tensor of the other side."""
        return min((d for other, d in self._found[point].items() if other not in excluding), default=math.inf)

    def are_mutual(self, a: Point, b: Point) -> bool:
        """Whether neither has a nearer tensor on the other side."""
        return self.distance(a, b) <= 1.001 * min(self.nearest(a), self.nearest(b)) + TIE
