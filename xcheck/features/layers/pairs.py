"""Pairs of tensors that stand for the same thing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.features.layers.likeness import Layout, Likeness
from xcheck.features.layers.sides import Point, Side, Span
from xcheck.numerics.errors import relative_error
from xcheck.records.tensors import Array
from xcheck.tasks.judge import kept_elements

# Two tensors further apart than this may be unrelated.
ALIKE = 0.5
UNRELATED = 0.9  # past this, a distance says nothing about the layout


@dataclass(frozen=True)
class TensorPair:
    a: Point
    b: Point
    layout: Layout
    how: str


@dataclass(frozen=True)
class Scope:
    """What `--pair`, `--mask` and `--precision` say, and how `compare` pairs the outputs."""

    partners: Mapping[str, str]  # B's output for each of A's
    is_declared: bool  # by the user, and so ahead of what structure and values say
    masks: Sequence[Array]  # one for each frame, or none
    has_fewer_bits: bool = False  # than float32, on either side, going by the records
    has_same_outputs: bool = False  # while nothing is exposed


class Pairs:
    """Iterates in the order of A's tensors."""

    def __init__(self, a: Side, b: Side, scope: Scope) -> None:
        self.a, self.b, self.scope, self.likeness = a, b, scope, Likeness(a, b)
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

    def add_outputs(self, how: str) -> None:
        for own, theirs in self.scope.partners.items():
            a, b = self.a.point_of(own), self.b.point_of(theirs)
            if a and b and a not in self and b in self.free_candidates(a):
                self.add(a, b, how)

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

    def own_values(self, pair: TensorPair) -> Array:
        return self.counted(pair.a, self.a.values(pair.a))

    def port_values(self, pair: TensorPair) -> Array:
        """B's tensor in A's shape."""
        return self.counted(pair.a, self.arranged(pair))

    def error(self, pair: TensorPair) -> float:
        return relative_error(self.port_values(pair), self.own_values(pair))

    def counted(self, point: Point, values: Array) -> Array:
        """What counts of values for a point of A: not the padded positions, nor what its activation cuts off.

        They may hold fewer runs than the point, or repeat them.
        """
        if limits := self.a.surviving_range(point):
            values = np.clip(values, *limits)
        masks = self.scope.masks
        frame = point.shape[1:] if len(masks) == point.shape[0] else point.shape[2:]
        kept = [found for mask in masks if (found := kept_elements(mask, frame)) is not None]
        if not kept or sum(found.size for found in kept) != point.size:
            return values
        return np.where(np.resize(np.stack(kept), values.shape), values, 0)

    def forced(self, span: Span) -> dict[str, Array]:
        """What B fed to this span of A; A's own values for an input of the model that B does not show."""
        return {p.name: self.arranged(self[p]) if p in self else self.a.values(p) for p in span.sources}

    def arranged(self, pair: TensorPair) -> Array:
        return pair.layout.to_a(self.b.values(pair.b), pair.a.shape)

    def best_layout(self, distances: Mapping[Layout, float]) -> Layout:
        """By value. Where a gross fault leaves values no guide, the layout that B's other tensors have."""
        nearest = min(distances, key=lambda layout: distances[layout])
        if distances[nearest] < ALIKE:
            return nearest
        usual = Counter(pair.layout.name for pair in self if len(self.likeness.by_layout(pair.a, pair.b)) > 1)
        if not usual:
            usual = Counter(pair.layout.name for pair in self if len(pair.a.shape) >= 4)
        total = usual.total() or 1
        return min(distances, key=lambda layout: min(distances[layout], UNRELATED) - 0.2 * usual[layout.name] / total)
