"""How alike the tensors of two sides are, in whichever layout makes them most alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from xcheck.diagnosis.layers.errors import TINY
from xcheck.diagnosis.layers.sides import Point, Side
from xcheck.records.tensors import Array

_SKETCH = 4096
_LARGEST = 1e18
# Distances run from 0 for equal tensors to about 1 for unrelated ones. Below this they differ only by rounding.
TIE = 1e-5
SAME = "same"


@dataclass(frozen=True)
class Layout:
    """B holds A's tensor with A's axis `source` moved to `target`."""

    name: str = SAME
    source: int = 0
    target: int = 0

    def shape_in_b(self, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = list(shape)
        sizes.insert(self.target % len(shape), sizes.pop(self.source))
        return tuple(sizes)

    def to_a(self, values: Array, shape: Sequence[int]) -> Array:
        return np.ascontiguousarray(np.moveaxis(values.reshape(self.shape_in_b(shape)), self.target, self.source))

    def to_b(self, values: Array, shape: Sequence[int]) -> Array:
        return np.moveaxis(values, self.source, self.target).reshape(shape)


def layouts(a: Point, b: Point) -> list[Layout]:
    """Those that fit B's shape, or all of them where B is flat."""
    options = [Layout()]
    # Axis 1 is the batch, unless a dump has dropped it.
    for first in (2, 1) if len(a.shape) == 4 and a.shape[1] > 1 else (2,) if len(a.shape) >= 4 else ():
        options += [Layout("channels-last", first, -1), Layout("channels-first", -1, first)]
    if sum(size > 1 for size in a.shape[1:]) < 2:
        return options[:1]
    return [layout for layout in options if _long(layout.shape_in_b(a.shape)) == _long(b.shape)] or options


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape[1:] if size != 1]


@lru_cache(maxsize=256)
def _places(shape: tuple[int, ...], layout: Layout) -> Array:
    """Where a fixed sample of A's elements lies in a flat tensor of that layout."""
    size = math.prod(shape)
    chosen = np.arange(size) if size <= _SKETCH else np.random.default_rng(0).integers(size, size=_SKETCH)
    coordinates = list(np.unravel_index(chosen, shape))
    coordinates.insert(layout.target % len(shape), coordinates.pop(layout.source))
    return np.asarray(np.ravel_multi_index(coordinates, layout.shape_in_b(shape)))


def sketch(values: Array, shape: tuple[int, ...], layout: Layout) -> Array:
    sample = np.ravel(values)[_places(shape, layout)].astype(np.float64)
    return np.asarray(np.clip(np.where(np.isfinite(sample), sample, 0), -_LARGEST, _LARGEST))


def distances(first: Array, second: Array, *, scaled: bool = True) -> Array:
    """From one sketch to each row of `second`. Unless `scaled`, only their correlation counts."""
    if not scaled:
        first, second = ((x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + TINY) for x in (first, second))
    spread = first.var() + second.var(-1) + 1e-4 * first.mean() ** 2 + TINY
    return np.asarray(np.sqrt(np.mean((second - first) ** 2, axis=-1) / spread))


class Likeness:
    """Distances between all tensors of equal size, as each side computed them."""

    def __init__(self, a: Side, b: Side) -> None:
        self._b = b
        self._by_size: dict[int, list[Point]] = defaultdict(list)
        self._sketches: dict[tuple[Point, tuple[int, ...], Layout], Array] = {}
        self._found: dict[Point, dict[Point, dict[Layout, float]]] = defaultdict(dict)
        for point in b.points:
            self._by_size[point.size].append(point)
        for point in a.points:
            own = sketch(a.values(point), point.shape, Layout())
            for other in self.candidates(point):
                self._found[point][other] = self._found[other][point] = self.measure(point, own, other)

    def candidates(self, a: Point) -> list[Point]:
        return self._by_size[a.size]

    def measure(self, a: Point, a_sketch: Array, b: Point) -> dict[Layout, float]:
        """By layout, for values of `a` that the caller gives."""
        options = layouts(a, b)
        if missing := [layout for layout in options if (b, a.shape, layout) not in self._sketches]:
            values = self._b.values(b)
            self._sketches |= {(b, a.shape, layout): sketch(values, a.shape, layout) for layout in missing}
        others = np.stack([self._sketches[b, a.shape, layout] for layout in options])
        return dict(zip(options, distances(a_sketch, others, scaled=not self._b.lacks_scale(b)).tolist()))

    def by_layout(self, a: Point, b: Point) -> dict[Layout, float]:
        return self._found[a][b]

    def distance(self, first: Point, second: Point) -> float:
        return min(self._found[first].get(second, {}).values(), default=math.inf)

    def nearest(self, point: Point, excluding: Iterable[Point] = ()) -> float:
        """The distance to the most alike tensor of the other side."""
        others = self._found[point].keys() - excluding
        return min((self.distance(point, other) for other in others), default=math.inf)

    def are_mutual(self, a: Point, b: Point) -> bool:
        """Whether neither has a nearer tensor on the other side."""
        return self.distance(a, b) <= 1.001 * min(self.nearest(a), self.nearest(b)) + TIE
