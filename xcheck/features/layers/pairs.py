"""Pairs of tensors that stand for the same thing."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xcheck.features.layers.likeness import Layout, Likeness
from xcheck.features.layers.sides import Point, Side, Span
from xcheck.records.tensors import Array

# Two tensors further apart than this may be unrelated.
ALIKE = 0.5
_UNRELATED = 0.9  # past this, a distance says nothing about the layout


@dataclass(frozen=True)
class TensorPair:
    a: Point
    b: Point
    layout: Layout
    how: str


def plain_name(name: str) -> str:
    """A name without what tools change when they make it a file name."""
    bare = re.sub(r"(:0|\.raw|\.bin|\.npy)+$", "", name.lower())
    return "_".join(re.findall(r"[^\W_]+", bare)) or name


class Pairs:
    """Iterates in the order of A's tensors."""

    def __init__(self, a: Side, b: Side, likeness: Likeness) -> None:
        self.a, self.b, self.likeness = a, b, likeness
        self._by_point: dict[Point, TensorPair] = {}

    def __iter__(self) -> Iterator[TensorPair]:
        return iter([self._by_point[point] for point in self.a.points if point in self._by_point])

    def __contains__(self, point: object) -> bool:
        return point in self._by_point

    def __getitem__(self, point: Point) -> TensorPair:
        return self._by_point[point]

    def points(self) -> list[Point]:
        """Those of both sides."""
        return list(self._by_point)

    def add(self, a: Point, b: Point, how: str, layout: Layout | None = None) -> None:
        self.restore(TensorPair(a, b, layout or self.best_layout(self.likeness.by_layout(a, b)), how))

    def restore(self, pair: TensorPair) -> None:
        self._by_point[pair.a] = self._by_point[pair.b] = pair

    def remove(self, pair: TensorPair) -> None:
        del self._by_point[pair.a], self._by_point[pair.b]

    def free_candidates(self, a: Point) -> list[Point]:
        return [point for point in self.likeness.candidates(a) if point not in self]

    def span_a(self, point: Point) -> Span:
        return self.a.span(point, self)

    def span_b(self, point: Point) -> Span:
        return self.b.span(point, self)

    def port_values(self, pair: TensorPair) -> Array:
        """B's tensor in A's shape."""
        return pair.layout.to_a(self.b.values(pair.b), pair.a.shape)

    def forced(self, span: Span) -> dict[str, Array]:
        """What B fed to this span of A; A's own values for an input of the model that B does not show."""
        return {p.name: self.port_values(self[p]) if p in self else self.a.values(p) for p in span.sources}

    def best_layout(self, distances: Mapping[Layout, float]) -> Layout:
        """By value. Where a gross fault leaves values no guide, the layout that B's other tensors have."""
        nearest = min(distances, key=lambda layout: distances[layout])
        if distances[nearest] < ALIKE:
            return nearest
        usual = Counter(pair.layout.name for pair in self if len(self.likeness.by_layout(pair.a, pair.b)) > 1)
        if not usual:
            usual = Counter(pair.layout.name for pair in self if len(pair.a.shape) >= 4)
        total = usual.total() or 1
        return min(distances, key=lambda layout: min(distances[layout], _UNRELATED) - 0.2 * usual[layout.name] / total)
