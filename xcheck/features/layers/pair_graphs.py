"""Pairs the tensors of two graphs: by structure, which no fault disturbs, then by value, then by name."""

from collections.abc import Iterable

from xcheck.features.layers.likeness import TIE, Layout
from xcheck.features.layers.pairs import ALIKE, Pairs
from xcheck.features.layers.sides import OpGroup, Point, Side, conversions
from xcheck.graphs.kinds import REARRANGING, WEIGHTED
from xcheck.records.tensors import plain_name

_FAR_NEARER = 0.3  # the ratio of two distances from which values overrule structure


def pair_graphs(pairs: Pairs) -> None:
    _pair_inputs(pairs)
    for block in [block for block in pairs.a.blocks if block.end not in pairs]:
        if partner := _same_place(pairs, block, strictly=True):
            _pair_blocks(pairs, block, partner)
        elif block.anchor.kind in REARRANGING or _pair_values(pairs, block) or _pair_names(pairs, block):
            continue
        elif partner := _same_place(pairs, block, strictly=False):
            _pair_blocks(pairs, block, partner)
    pairs.add_outputs("position")


def _pair_inputs(pairs: Pairs) -> None:
    """One model may normalize or transpose its input with ops of its own, so any of its tensors can be the partner."""
    distance = pairs.likeness.distance
    for point in pairs.a.inputs:
        free = pairs.free_candidates(point)
        inputs = [other for other in free if other in pairs.b.inputs]
        named = [other for other in inputs if other.name == point.name]
        best = min(named or inputs, key=lambda other: distance(point, other), default=None)
        inner = min(free, key=lambda other: distance(point, other), default=None)
        if inner and distance(point, inner) < 0.05 and (best is None or distance(point, best) > ALIKE):
            pairs.add(point, inner, "value")
        elif best and pairs.likeness.nearest(best) > min(0.05, 0.1 * distance(point, best)) - TIE:
            pairs.add(point, best, "position")


def _same_place(pairs: Pairs, block: OpGroup, *, strictly: bool) -> OpGroup | None:
    """B's block of the same size that reads the same tensors. Not strictly, it may be another op or be miswired."""
    span = pairs.span_a(block.end)
    sources = {pairs[point].b for point in span.sources if point in pairs}
    found, near = [], _downstream(pairs, sources or pairs.b.inputs, len(span.weighted))
    for point in (point for point in pairs.free_candidates(block.end) if point.name in near):
        other = pairs.b.block_of.get(point.name)
        if other is None or point is not other.end or any(inner in pairs for inner in other.points):
            continue
        same_kind = other.anchor.kind == block.anchor.kind
        if not (same_kind if strictly else _are_read_alike(pairs, block, other)):
            continue
        other_span = pairs.span_b(point)
        read = {source for source in other_span.sources if source in pairs}
        wired_alike = read == sources or (not strictly and same_kind and bool(read & sources))
        if wired_alike and len(other_span.weighted) == len(span.weighted) and _may_pair(pairs, block, other):
            found.append(other)
    return min(found, key=lambda other: _cost(pairs, block.end, other.end), default=None)


def _downstream(pairs: Pairs, starts: Iterable[Point], most_weighted: int) -> set[str]:
    """B's unpaired tensors that lie past no more than so many ops with weights."""
    depths: dict[str, int] = {}
    graph = pairs.b.graph
    assert graph is not None
    pending = [(point.name, 0) for point in starts]
    while pending:
        name, depth = pending.pop()
        for op in graph.consumers[name]:
            deeper = depth + (op.kind in WEIGHTED)
            for output in op.outputs:
                if deeper < depths.get(output, most_weighted + 1) and pairs.b.by_name.get(output) not in pairs:
                    depths[output] = deeper
                    pending.append((output, deeper))
    return set(depths)


def _may_pair(pairs: Pairs, block: OpGroup, other: OpGroup) -> bool:
    if block.anchor.kind in REARRANGING and block.end.shape[2:] != other.end.shape[2:]:
        return False
    # A tensor that is far more like one elsewhere belongs there: its op has been split up, or merged with others.
    ignored = {*pairs.points(), *block.points, *other.points, *_copies(pairs.a), *_copies(pairs.b)}
    elsewhere = min(pairs.likeness.nearest(end, ignored) for end in (block.end, other.end))
    return elsewhere >= min(_FAR_NEARER * pairs.likeness.distance(block.end, other.end) - TIE, 0.1)


def _copies(side: Side) -> list[Point]:
    """Rearranged tensors say nothing of their own about where a value belongs."""
    return [point for block in side.blocks if block.anchor.kind in REARRANGING for point in block.points]


def _are_read_alike(pairs: Pairs, block: OpGroup, other: OpGroup) -> bool:
    return other.anchor.kind not in REARRANGING and _readers(pairs.a, block.end) == _readers(pairs.b, other.end)


def _readers(side: Side, point: Point) -> set[str]:
    assert side.graph is not None
    return {op.kind for op in side.graph.consumers[conversions(side.graph, point.name)[-1]]}


def _cost(pairs: Pairs, a: Point, b: Point) -> tuple[float, bool, float]:
    """Among twin branches, a faulty op must not take the partner of its healthy sibling."""
    distance = pairs.likeness.distance(a, b)
    regret = distance - pairs.likeness.nearest(b, pairs)
    return round(regret, 1), plain_name(a.name) != plain_name(b.name), distance


def _pair_blocks(pairs: Pairs, block: OpGroup, other: OpGroup) -> None:
    # A transposition is compared as it stands, or a search for the layout would hide a wrong one.
    layout = Layout() if block.anchor.kind in REARRANGING else None
    pairs.add(block.end, other.end, "structure", layout)
    if _steps(block) == _steps(other):
        for a, b in zip(block.points[:-1], other.points):
            pairs.add(a, b, "structure", pairs[block.end].layout if a.shape == block.end.shape else None)


def _steps(block: OpGroup) -> list[tuple[str, str | None, int]]:
    return [(point.op.kind, point.op.activation, point.size) for point in block.points if point.op]


def _pair_values(pairs: Pairs, block: OpGroup) -> bool:
    likeness = pairs.likeness
    for point in block.points:
        alike = (b for b in pairs.free_candidates(point) if likeness.distance(point, b) < ALIKE)
        if partner := next((b for b in alike if likeness.are_mutual(point, b)), None):
            pairs.add(point, _counterpart(pairs, block, point, partner), "value")
    return any(point in pairs for point in block.points)


def _counterpart(pairs: Pairs, block: OpGroup, point: Point, nearest: Point) -> Point:
    """Inherited noise can drown a small step such as a bias, so that values find the block but not the place in it.

    Where two blocks end alike, places are counted from the end: it is the first op that converters split or merge.
    """
    other = pairs.b.block_of.get(nearest.name)
    if other is None or not _values_allow(pairs, block.end, other.end):
        return nearest
    placed = dict(zip(reversed(block.points), reversed(other.points))).get(point, nearest)
    return placed if placed not in pairs and _values_allow(pairs, point, placed) else nearest


def _values_allow(pairs: Pairs, a: Point, b: Point) -> bool:
    distance = pairs.likeness.distance(a, b)
    return distance < ALIKE and pairs.likeness.nearest(a) >= _FAR_NEARER * distance


def _pair_names(pairs: Pairs, block: OpGroup) -> bool:
    """Converters reuse names freely, so a name counts only where the op is of the same kind."""
    end = block.end
    for other in pairs.free_candidates(end):
        partner = pairs.b.block_of.get(other.name)
        is_namesake = partner and other.name == end.name and partner.anchor.kind == block.anchor.kind
        if partner and is_namesake and _may_pair(pairs, block, partner):
            pairs.add(end, other, "name")
            return True
    return False
