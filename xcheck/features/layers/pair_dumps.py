"""Pairs the tensors of a dump, which has no structure: by name, by value, and last by trying them in A's graph."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from xcheck.features.layers.executor import CannotRunError, Executor
from xcheck.features.layers.likeness import TIE, Layout, layouts
from xcheck.features.layers.pairs import ALIKE, UNRELATED, Pairs
from xcheck.features.layers.sides import OpGroup, Point, conversions
from xcheck.graphs.kinds import REARRANGING
from xcheck.numerics.values import line_fit
from xcheck.records.tensors import Array, plain_name

_CLOSE = 0.15  # nearer than this, two tensors are the same one but for rounding
_MOST_TRIALS = 12


def pair_dump(pairs: Pairs, executor: Executor | None) -> None:
    _pair_names(pairs)
    _pair_values(pairs, _CLOSE)
    for block in pairs.a.blocks if executor else ():
        if executor and any(point not in pairs and pairs.free_candidates(point) for point in block.points):
            try:
                _pair_forced(pairs, block, executor)
            except CannotRunError:
                continue
    _pair_values(pairs, UNRELATED)
    _pair_leftovers(pairs)


def _pair_names(pairs: Pairs) -> None:
    for spell in (str, plain_name):
        for point in pairs.a.points:
            names = conversions(pairs.a.graph, point.name) if pairs.a.graph else [point.name]
            wanted = {spell(name) for name in names}
            named = [other for other in pairs.free_candidates(point) if spell(other.name) in wanted]
            if named and point not in pairs:
                # A dump of a QDQ model holds the floats before quantization too; the next op reads the last form.
                spelled = [spell(name) for name in names]
                named.sort(key=lambda other: pairs.likeness.distance(point, other))
                _pair_namesakes(pairs, point, max(named, key=lambda other: spelled.index(spell(other.name))))


def _pair_namesakes(pairs: Pairs, point: Point, other: Point) -> None:
    """A fused op is often dumped under the name of its first part, and numbers may name different tensors."""
    likeness, block = pairs.likeness, pairs.a.block_of.get(point.name)
    named, nearest = likeness.distance(point, other), likeness.nearest(other)
    later = block.points[block.points.index(point) + 1 :] if block else []
    free = (part for part in later if part not in pairs and not _is_taken(pairs, part, other))
    fused = min(free, key=lambda part: likeness.distance(part, other), default=None)
    if fused and likeness.distance(fused, other) < ALIKE * named - TIE:
        pairs.add(fused, other, "name")
        return
    # A tensor that is far more like another one is that one, unless it is a copy, made by an op that did nothing.
    is_elsewhere = nearest <= (ALIKE * named if named > UNRELATED else min(0.3 * named - TIE, _CLOSE))
    twins = (twin for twin in pairs.a.points if likeness.distance(twin, other) <= nearest + TIE)
    if not is_elsewhere or all(_is_taken(pairs, twin, other) for twin in twins):
        pairs.add(point, other, "name")


def _is_taken(pairs: Pairs, point: Point, rival: Point) -> bool:
    """Whether a tensor of B has the point's name, and is about as like it as the rival is."""
    likeness = pairs.likeness
    names = conversions(pairs.a.graph, point.name) if pairs.a.graph else [point.name]
    namesakes = (b for b in likeness.candidates(point) if plain_name(b.name) in map(plain_name, names))
    return any(
        likeness.distance(point, b) <= likeness.distance(point, rival) + _CLOSE for b in namesakes if b is not rival
    )


def _pair_values(pairs: Pairs, furthest: float) -> None:
    likeness = pairs.likeness
    for point in pairs.a.points:
        alike = (b for b in pairs.free_candidates(point) if likeness.distance(point, b) < furthest)
        if point not in pairs and (partner := next((b for b in alike if likeness.are_mutual(point, b)), None)):
            pairs.add(point, partner, "value")


def _pair_forced(pairs: Pairs, block: OpGroup, executor: Executor) -> None:
    """After a fault, B's tensors resemble only what A's ops make of B's own earlier tensors."""
    for point in block.points:
        if point in pairs or not pairs.free_candidates(point):
            continue
        distance, partner, layout = _nearest(
            pairs, point, _expected(pairs, point, executor), pairs.free_candidates(point)
        )
        is_last = point is block.end
        if distance < _CLOSE and distance <= pairs.likeness.nearest(partner) + TIE:
            pairs.add(point, partner, "value", layout)
        elif not any(inner in pairs for inner in block.points) or is_last:
            _pair_by_trial(pairs, point, executor)


def _pair_by_trial(pairs: Pairs, point: Point, executor: Executor) -> None:
    """A wrong tensor resembles nothing. It gives itself away when the next op, fed with it, matches B again."""
    if point.op is None or point.op.kind in REARRANGING or not (readers := _readers(pairs, point)):
        return
    before = min(_mismatch(pairs, reader, executor) for reader in readers)
    if before < 1e-3:
        return
    trials = []
    free = sorted(pairs.free_candidates(point), key=lambda other: pairs.likeness.distance(point, other))
    for other in free[: _MOST_TRIALS if before < _CLOSE else None]:
        for layout in layouts(point.shape, other.shape):
            pairs.add(point, other, "value", layout)
            trials.append((min(_mismatch(pairs, reader, executor) for reader in readers), other, layout))
            pairs.remove(pairs[point])
    after, other, layout = min(trials, key=lambda trial: trial[0])
    if after < min(_CLOSE, 0.3 * before):
        pairs.add(point, other, "value", layout)


def _readers(pairs: Pairs, point: Point) -> list[Point]:
    """The points of the next blocks, which can tell whether a tensor is the one that they read."""
    graph = pairs.a.graph
    assert graph is not None
    ops = graph.consumers[conversions(graph, point.name)[-1]]
    blocks = dict.fromkeys(pairs.a.block_of[op.outputs[0]] for op in ops if op.outputs[0] in pairs.a.block_of)
    later = [reader for block in blocks for reader in block.points]
    return later[later.index(point) + 1 :] if point in later else later


def _mismatch(pairs: Pairs, point: Point, executor: Executor) -> float:
    others = [pairs[point].b] if point in pairs else pairs.free_candidates(point)
    return _nearest(pairs, point, _expected(pairs, point, executor), others)[0] if others else np.inf


def _expected(pairs: Pairs, point: Point, executor: Executor) -> Array:
    span = pairs.span_a(point)
    return executor.run(span.ops, pairs.forced(span))[point.name]


def _nearest(pairs: Pairs, point: Point, values: Array, others: list[Point]) -> tuple[float, Point, Layout]:
    distances = pairs.likeness.measure(point, values)
    found = ((distance, b, layout) for b in others for layout, distance in distances[b].items())
    return min(found, key=lambda match: match[0])


def _pair_leftovers(pairs: Pairs) -> None:
    """What is left of the same size pairs up in order, where both sides have equally many."""
    ends = [block.end for block in pairs.a.blocks if not any(point in pairs for point in block.points)]
    for candidates in (ends, pairs.a.outputs()) if pairs.a.graph else (pairs.a.points,):
        for point in candidates:
            own = [other for other in candidates if other.size == point.size and other not in pairs]
            # A second copy of a paired tensor, such as its form before quantization, is no leftover.
            free = [b for b in pairs.free_candidates(point) if pairs.likeness.nearest(b) > _CLOSE]
            is_moved = point.op is not None and point.op.kind in REARRANGING
            if point not in pairs and len(own) == len(free) and not is_moved:
                pairs.add(point, free[0], "position")


def recover_scales(pairs: Pairs, executor: Executor | None) -> int:
    """Give a scale to integers that were dumped without one. Returns how many had to be fitted."""
    unscaled = [pair for pair in pairs if pairs.b.lacks_scale(pair.b)]
    known = {pair.b.name: grid for pair in unscaled if (grid := _own_grid(pairs, pair.a, pair.b))}
    fitted = {pair.b.name: _fit(pairs.port_values(pair), pairs.a.values(pair.a)) for pair in unscaled}
    is_same_model = _mostly_agree(known, fitted)
    for pair in unscaled:
        if is_same_model and pair.b.name in known:
            scale, zero_point = known[pair.b.name]
        elif executor and pair.a.op:
            scale, zero_point = _fit(pairs.port_values(pair), _expected(pairs, pair.a, executor))
        else:
            scale, zero_point = fitted[pair.b.name]
        pairs.b.rescale(dataclasses.replace(pairs.b.specs[pair.b.name], scale=scale, zero_point=zero_point))
    return len(unscaled) - is_same_model * len(known)


def _own_grid(pairs: Pairs, a: Point, b: Point) -> tuple[float, int] | None:
    """A's scale and zero point for this tensor, in B's integer type."""
    precision = pairs.a.precision(a)
    if not precision.is_quantized or pairs.a.graph is None:
        return None
    return precision.step, int(np.iinfo(pairs.b.specs[b.name].dtype).min - round(precision.low / precision.step))


def _mostly_agree(known: Mapping[str, tuple[float, int]], fitted: Mapping[str, tuple[float, int]]) -> bool:
    """Judged on the nearest third, as a fault spoils the fit of every later tensor."""
    gaps = sorted(abs(fitted[name][0] / scale - 1) for name, (scale, _) in known.items())
    return bool(gaps) and (gaps[len(gaps) // 3] < 0.02 or gaps[0] < 1e-3)


def _fit(levels: Array, real: Array) -> tuple[float, int]:
    """Least squares, without the values that B clipped."""
    inside = (levels > levels.min()) & (levels < levels.max()) & np.isfinite(real)
    line = line_fit(real[inside], levels[inside])
    if line.correlation < ALIKE:
        return float(np.ptp(real) / max(np.ptp(levels), 1)) or 1.0, int(levels.min())
    return 1 / line.gain, round(line.offset)
