"""How much of a difference between two timings is more than noise.

Samples in a row share the machine's state, so they are not independent. Each block of them gives one level, and the
interval comes from the levels alone: it is the Mann-Whitney interval, over every pair of one level from each side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.checks.timings import statistics_of
from xcheck.records.profile import Profile
from xcheck.records.tensors import Array
from xcheck.records.timing import OpSamples

NOISE_FLOOR = 0.05  # two processes differ by this much through memory layout and clock speed alone
NO_SPREAD_ALLOWANCE = 0.25  # stands in for the noise of a source that holds one figure
_QUIET_PERCENTILE = 10  # other work on the machine only ever adds time
_MOST_BLOCKS = 8
_Z_99 = 2.576


@dataclass(frozen=True)
class Difference:
    """`low` and `high` bound `b - a`. Without spread on both sides they rest on the allowance, and are no interval."""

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
        error = _Z_99 * known.std / math.sqrt(max(1, min(known.count or 1, _MOST_BLOCKS**2)))
        return np.array([max(known.avg - error, 0), known.avg, known.avg + error])
    return np.array([known.avg])


def difference(a: Array, b: Array, drift: float = 1.0, resolution: float = 0.0) -> Difference:
    """`drift` is how much slower the machine itself was for B. It widens the interval and never moves the estimate."""
    has_interval = min(len(a), len(b)) > 1
    margin = 1 + (NOISE_FLOOR if has_interval else NO_SPREAD_ALLOWANCE)
    typical_a, typical_b = float(np.median(a)), float(np.median(b))
    rank = _rank(len(a), len(b))
    low = np.sort(np.subtract.outer(b / (margin * max(drift, 1)), a), axis=None)[rank]
    high = np.sort(np.subtract.outer(b * margin / min(drift, 1), a), axis=None)[-1 - rank]
    change = typical_b - typical_a
    bounds = (min(float(low), change) - resolution, max(float(high), change) + resolution)
    return Difference(typical_a, typical_b, *bounds, has_interval)


def _rank(m: int, n: int) -> int:
    """How many of the m * n differences lie below the 99% interval, by the normal approximation."""
    return max(0, math.floor(m * n / 2 - _Z_99 * math.sqrt(m * n * (m + n + 1) / 12) - 0.5))


def machine_drift(a: Profile, b: Profile) -> float:
    """How much longer the yardstick took beside B than beside A. Meaningful only for one machine."""
    if not (a.yardstick and b.yardstick):
        return 1.0
    ours, theirs = (float(np.median(levels([OpSamples("", "", p.yardstick)], p.blocks, quiet=True))) for p in (a, b))
    return theirs / ours
