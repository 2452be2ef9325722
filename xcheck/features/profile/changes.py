"""Two profiles: how much slower B is beyond noise, and which ops made it so."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xcheck.features.profile.op_pairing import OpPair, backend_of, pair_groups, pair_ops, type_of
from xcheck.features.profile.result import OpChange, Slowdown
from xcheck.features.profile.summary import merged, timing_of, totals
from xcheck.numerics.timings import Tree, average, statistics_of
from xcheck.records.tensors import Array
from xcheck.records.timing import OpSamples, Profile

NOISE_FLOOR = 0.05  # two processes differ by this much through memory layout and clock speed alone
NO_SPREAD_ALLOWANCE = 0.25  # stands in for the noise of a source that holds one figure
_QUIET_PERCENTILE = 10  # other work on the machine only ever adds time
_AMPLE_INFERENCES = 30  # an average of this many is as steady as a run whose samples agree
_MOST_BLOCKS = 8
_Z_99 = 2.576
_TIMER_RESOLUTION_US = 1.0
_MOST_NAMES = 4


@dataclass(frozen=True)
class Matching:
    """Pairs of one block from each side."""

    a: Array
    b: Array
    drift: Array  # how much slower the machine itself was for B's block: it widens the interval, and corrects nothing
    outliers: int  # pairs to leave out at each end


@dataclass(frozen=True)
class TimeDifference:
    """`low` and `high` bound the change. Without spread on both sides they rest on the allowance: no interval."""

    a: float
    b: float
    low: float
    high: float
    has_interval: bool

    @property
    def noise(self) -> bool | None:
        return self.low <= 0 <= self.high if self.has_interval else None

    @property
    def interval(self) -> tuple[float | None, float | None]:
        return (self.low, self.high) if self.has_interval else (None, None)


def levels(events: Sequence[OpSamples], blocks: int | None, quiet: bool) -> Array:
    """The events' joint time in each block: its quiet end, or else its median. One level means no spread is known."""
    each = [_levels(event, blocks, _QUIET_PERCENTILE if quiet else 50) for event in events]
    if len({len(found) for found in each}) > 1:
        return np.array([sum(float(np.median(found)) for found in each)])
    return np.asarray(np.sum(each, axis=0))


def _levels(event: OpSamples, blocks: int | None, percentile: float) -> Array:
    if event.samples:
        samples = np.asarray(event.samples, np.float64)
        count = min(blocks or _MOST_BLOCKS, len(samples))
        rows = samples[len(samples) % count :].reshape(count, -1)
        return np.asarray(np.percentile(rows, percentile, axis=1))
    known = statistics_of(event)
    if known.p10 is not None and known.p50 is not None and known.p90 is not None and known.p10 < known.p90:
        return np.array([known.p10, known.p50, known.p90])
    if known.std is not None and (known.count or 0) > 1:
        error = _Z_99 * known.std / math.sqrt(min(known.count or 1, _MOST_BLOCKS))
        return np.array([max(known.avg - error, 0), known.avg, known.avg + error])
    return np.array([known.avg])


def allowance(events: Sequence[OpSamples]) -> float:
    """What to allow for noise, where these events give no interval."""
    is_steady = events and all((statistics_of(event).count or 0) >= _AMPLE_INFERENCES for event in events)
    return NOISE_FLOOR if is_steady else NO_SPREAD_ALLOWANCE


def all_pairs(m: int, n: int) -> Matching:
    """Gives the 99% Mann-Whitney interval, or the whole range where there are too few blocks for that."""
    a, b = np.divmod(np.arange(m * n), n)
    outliers = math.floor(m * n / 2 - _Z_99 * math.sqrt(m * n * (m + n + 1) / 12) - 0.5)
    return Matching(a, b, np.ones(m * n), max(0, outliers))


def by_machine_speed(a: Profile, b: Profile) -> Matching | None:
    """Each block with the other side's block in which the yardstick ran most alike. Only for one machine."""
    if not (a.yardstick and b.yardstick):
        return None
    ours, theirs = (levels([OpSamples("", "", side.yardstick)], side.blocks, quiet=True) for side in (a, b))
    gaps = np.abs(np.subtract.outer(np.log(ours), np.log(theirs)))
    rows = np.concatenate([np.arange(len(ours)), gaps.argmin(axis=0)])
    columns = np.concatenate([gaps.argmin(axis=1), np.arange(len(theirs))])
    return Matching(rows, columns, theirs[columns] / ours[rows], outliers=len(rows) // 8)


def difference(a: Array, b: Array, matching: Matching | None = None, resolution: float = 0.0) -> TimeDifference:
    """Bounds on `b - a`. `resolution` is the timer's."""
    found = _bounded(a, b, matching, np.subtract, NO_SPREAD_ALLOWANCE)
    return dataclasses.replace(found, low=found.low - resolution, high=found.high + resolution)


def relative_difference(
    a: Array, b: Array, matching: Matching | None = None, allowed: float = NO_SPREAD_ALLOWANCE
) -> TimeDifference:
    """Bounds on `b / a - 1`, for levels above zero. `allowed` stands in for the noise where there is no interval."""
    return _bounded(a, b, matching, lambda theirs, ours: theirs / ours - 1, allowed)


def _bounded(
    a: Array, b: Array, matching: Matching | None, change: Callable[[Any, Any], Any], allowed: float
) -> TimeDifference:
    has_interval = min(len(a), len(b)) > 1
    margin = 1 + (NOISE_FLOOR if has_interval else allowed)
    if matching is None or (matching.a.max() + 1, matching.b.max() + 1) != (len(a), len(b)):
        matching = all_pairs(len(a), len(b))
    ours, theirs = a[matching.a], b[matching.b]
    low = np.sort(change(theirs / (margin * np.maximum(matching.drift, 1)), ours))[matching.outliers]
    high = np.sort(change(theirs * margin / np.minimum(matching.drift, 1), ours))[-1 - matching.outliers]
    typical_a, typical_b = statistics.median(ours.tolist()), statistics.median(theirs.tolist())
    estimate = change(typical_b, typical_a)
    return TimeDifference(typical_a, typical_b, float(min(low, estimate)), float(max(high, estimate)), has_interval)


class _Side:
    def __init__(self, profile: Profile, other: Profile) -> None:
        self.profile, self.tree = profile, Tree(profile.events)
        self.totals = totals(self.tree)
        self.op_units = {op.unit for op in self.tree.ops}
        self.main_unit = "cycles" if "cycles" in self.op_units else "us"
        # Another tool's averages must not be held against the quiet end of our samples.
        self._quiet = bool(profile.blocks and other.blocks)
        self._frames = (profile.frames_per_inference or 1) if batches_differ(profile, other) else 1

    def levels(self, events: Sequence[OpSamples]) -> Array:
        return levels(events, self.profile.blocks, self._quiet) / self._frames

    def ops(self, unit: str) -> list[OpSamples]:
        return [op for op in self.tree.ops if op.unit == unit]


def batches_differ(a: Profile, b: Profile) -> bool:
    """Times are then compared per frame. An imported profile is taken to be of one frame."""
    return (a.frames_per_inference or 1) != (b.frames_per_inference or 1)


class Changes:
    def __init__(self, a: Profile, b: Profile, same_machine: bool) -> None:
        self._a, self._b = _Side(a, b), _Side(b, a)
        self._matching = by_machine_speed(a, b) if same_machine else None
        self.drift = float(np.median(self._matching.drift)) if self._matching else 1.0
        self.allowance = allowance([*self._a.tree.ops, *self._b.tree.ops])
        self.has_ops = bool(self._a.op_units and self._b.op_units)
        self.by_share = self.has_ops and self._a.main_unit != self._b.main_unit

    def slowdown(self) -> Slowdown | None:
        """None where the two sides have no total in the same unit."""
        a, b = self._a, self._b
        if a.profile.latency and b.profile.latency:
            return self._slowdown("latency", [a.profile.latency], [b.profile.latency])
        for unit in ("us", "cycles"):
            ours, theirs = (side.tree.outermost(unit) or _latency(side.profile, unit) for side in (a, b))
            if ours and theirs:
                return self._slowdown("total", ours, theirs)
        return None

    def _slowdown(self, measure: str, ours: Sequence[OpSamples], theirs: Sequence[OpSamples]) -> Slowdown | None:
        a, b = self._a.levels(ours), self._b.levels(theirs)
        if np.median(a) <= 0 or np.median(b) <= 0:
            return None
        found = relative_difference(np.maximum(a, a.max() * 1e-6), b, self._matching, self.allowance)
        beyond_noise = min(max(found.low, 0.0), found.high)
        estimate = found.b / found.a - 1
        return Slowdown(measure, ours[0].unit, found.a, found.b, estimate, *found.interval, found.noise, beyond_noise)

    def ops(self, by: str) -> tuple[OpChange, ...]:
        """The largest change first. Where both units occur, each change is weighed against the total in its own."""
        if not self.has_ops:
            return ()
        units = [(self._a.main_unit, self._b.main_unit)] if self.by_share else [("cycles",) * 2, ("us",) * 2]
        ranked = []
        for unit_a, unit_b in units:
            ours, theirs = self._a.ops(unit_a), self._b.ops(unit_b)
            pairs = pair_ops(ours, theirs) if by == "op" else pair_groups(ours, theirs, by)
            scales = [self._scale(self._a, ours), self._scale(self._b, theirs)]
            changes = [self._change(pair, by, *scales) for pair in pairs]
            moved = sum(abs(change.change) for change in changes)
            whole = max((s.totals[unit_b].statistics.avg for s in (self._a, self._b) if unit_b in s.totals), default=0)
            for change in changes:
                part = abs(change.change) / moved if moved else None
                ranked.append((abs(change.change) / (whole or 1), dataclasses.replace(change, part=part)))
        return tuple(change for _, change in sorted(ranked, key=lambda entry: -entry[0]))

    def _scale(self, side: _Side, ops: Sequence[OpSamples]) -> float:
        """What turns a side's times into the figures that are compared."""
        whole = sum(float(np.median(side.levels([op]))) for op in ops) if self.by_share else 1.0
        return 1 / whole if whole else 0.0

    def _difference(self, pair: OpPair, scale_a: float, scale_b: float) -> TimeDifference:
        ours = self._a.levels(pair.a) * scale_a if pair.a else np.zeros_like(self._b.levels(pair.b))
        theirs = self._b.levels(pair.b) * scale_b if pair.b else np.zeros_like(ours)
        if self.by_share:
            return difference(ours, theirs)
        resolution = _TIMER_RESOLUTION_US if (pair.b or pair.a)[0].unit == "us" else 0.0
        return difference(ours, theirs, self._matching, resolution)

    def _change(self, pair: OpPair, by: str, scale_a: float, scale_b: float) -> OpChange:
        side, ops = (self._b, pair.b) if pair.b else (self._a, pair.a)
        timing = timing_of(merged(ops, _name(pair, by)), "op", side.totals)
        found = self._difference(pair, scale_a, scale_b)
        return OpChange(
            **vars(timing),
            a_ops=tuple(op.name for op in pair.a),
            b_ops=tuple(op.name for op in pair.b),
            paired_by=pair.paired_by,
            a=found.a,
            b=found.b,
            change=found.b - found.a,
            low=found.interval[0],
            high=found.interval[1],
            noise=found.noise,
            part=None,
        )


def _latency(profile: Profile, unit: str) -> list[OpSamples]:
    return [profile.latency] if profile.latency and unit == "us" else []


def _name(pair: OpPair, by: str) -> str:
    ops = pair.b or pair.a
    if by == "backend":
        return backend_of(ops[0])
    if by == "type" or (pair.paired_by == "type" and len(ops) > 1):
        return type_of(max(ops, key=average))
    names = [op.name for op in ops]
    return " + ".join(names) if len(names) <= _MOST_NAMES else f"{names[0]} and {len(names) - 1:,} more"
