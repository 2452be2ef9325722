"""How much of a difference between two timings is more than noise.

Samples in a row share the machine's state, so they are not independent. Each block of them gives one level. Blocks of A
are matched with blocks of B, and the interval is the range of their differences, without the most extreme few.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xcheck.checks.timing.timings import statistics_of
from xcheck.records.profile import Profile
from xcheck.records.tensors import Array
from xcheck.records.timing import OpSamples

NOISE_FLOOR = 0.05  # two processes differ by this much through memory layout and clock speed alone
NO_SPREAD_ALLOWANCE = 0.25  # stands in for the noise of a source that holds one figure
_QUIET_PERCENTILE = 10  # other work on the machine only ever adds time
_AMPLE_INFERENCES = 30  # an average of this many is as steady as a run whose samples agree
_MOST_BLOCKS = 8
_Z_99 = 2.576


@dataclass(frozen=True)
class Matching:
    """Pairs of one block from each side."""

    a: Array
    b: Array
    drift: Array  # how much slower the machine itself was for B's block: it widens the interval, and corrects nothing
    outliers: int  # pairs to leave out at each end


@dataclass(frozen=True)
class Difference:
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


def difference(a: Array, b: Array, matching: Matching | None = None, resolution: float = 0.0) -> Difference:
    """Bounds on `b - a`. `resolution` is the timer's."""
    found = _bounded(a, b, matching, np.subtract, NO_SPREAD_ALLOWANCE)
    return dataclasses.replace(found, low=found.low - resolution, high=found.high + resolution)


def relative_difference(
    a: Array, b: Array, matching: Matching | None = None, allowed: float = NO_SPREAD_ALLOWANCE
) -> Difference:
    """Bounds on `b / a - 1`, for levels above zero. `allowed` stands in for the noise where there is no interval."""
    return _bounded(a, b, matching, lambda theirs, ours: theirs / ours - 1, allowed)


def _bounded(
    a: Array, b: Array, matching: Matching | None, change: Callable[[Any, Any], Any], allowed: float
) -> Difference:
    has_interval = min(len(a), len(b)) > 1
    margin = 1 + (NOISE_FLOOR if has_interval else allowed)
    if matching is None or (matching.a.max() + 1, matching.b.max() + 1) != (len(a), len(b)):
        matching = all_pairs(len(a), len(b))
    ours, theirs = a[matching.a], b[matching.b]
    low = np.sort(change(theirs / (margin * np.maximum(matching.drift, 1)), ours))[matching.outliers]
    high = np.sort(change(theirs * margin / np.minimum(matching.drift, 1), ours))[-1 - matching.outliers]
    typical_a, typical_b = statistics.median(ours.tolist()), statistics.median(theirs.tolist())
    estimate = change(typical_b, typical_a)
    return Difference(typical_a, typical_b, float(min(low, estimate)), float(max(high, estimate)), has_interval)
