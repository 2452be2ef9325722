"""Where a series of figures changes its level."""

import itertools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from xcheck.records.tensors import Array

_SIGMAS = 3.7  # by which two levels must differ; a steady series of 60 then shows a step about once in 200
_WINDOW, _CLIP = 5, 2.0
_PLAUSIBLE = 4.0  # twice the logarithm of a likelihood ratio of about 7


class Level(NamedTuple):
    start: int
    end: int
    value: float
    other_starts: tuple[int, ...]  # neighbors that fit nearly as well


def levels(values: Array, least_noise: float, *, least_spike: float | None = None) -> list[Level]:
    """With `least_spike`, one or two stray values make no level, unless they lie that far off at an end."""
    noise = max(noise_of(values), least_noise)
    steady = values if least_spike is None else _without_spikes(values, noise, least_spike)
    scaled = (steady - steady[0]) / noise
    edges = [0, *partition(scaled, _SIGMAS**2), len(values)]
    return [
        Level(start, end, float(np.median(values[start:end])), _other_starts(scaled, earlier, start, end))
        for earlier, (start, end) in zip([0, *edges], itertools.pairwise(edges))
    ]


def noise_of(values: Array) -> float:
    """From the changes between neighbors, whose largest may be steps. The fewer there are, the higher the estimate."""
    changes = np.sort(np.abs(np.diff(values)))
    if len(changes) < 2:
        return 0.0
    kept = len(changes) - min(len(changes) // 2, max(6, len(changes) // 10))
    share, normal = kept / (len(changes) + 1), NormalDist()
    cut = normal.inv_cdf((1 + share) / 2)
    expected = share - 2 * cut * normal.pdf(cut) + (1 - share) * cut**2  # of a unit normal's square, capped at `cut`
    variance = np.mean(changes.clip(max=changes[kept - 1]) ** 2) / (2 * expected)
    return math.sqrt(variance) * (1 + 6 / kept)


def partition(values: Array, penalty: float) -> list[int]:
    """The starts of all levels but the first, for the least sum of squared errors plus `penalty` for each level."""
    if np.var(values) * len(values) <= penalty:
        return []
    sums = np.concatenate([[0], np.cumsum(values)])
    lengths = np.arange(len(values), 0, -1)
    best, starts = np.zeros(len(sums)), [0]
    for end in range(1, len(sums)):
        costs = best[:end] - (sums[end] - sums[:end]) ** 2 / lengths[-end:]  # all partitions share the sum of squares
        starts.append(int(costs.argmin()))
        best[end] = costs[starts[-1]] + penalty
    found = [starts[-1]]
    while found[-1]:
        found.append(starts[found[-1]])
    return found[-2::-1]


def _without_spikes(values: Array, noise: float, least_spike: float) -> Array:
    if len(values) < _WINDOW:
        return values
    medians = np.median(np.lib.stride_tricks.sliding_window_view(values, _WINDOW), axis=1)
    reach = _WINDOW // 2
    usual = np.pad(medians, reach, "edge")
    strays = np.abs(values - usual)
    clipped = values.clip(usual - _CLIP * noise, usual + _CLIP * noise)
    # Nothing follows the newest value, to tell whether it lasts. It counts if it dwarfs every spike so far.
    # So does a low first value; a high one is a cold start.
    for end, outermost, stray in ((slice(reach), 0, usual[0] - values[0]), (slice(-reach, None), -1, strays[-1])):
        if stray > max(least_spike, 2 * strays[reach:-reach].max()):
            clipped[end] = np.where(strays[end] > strays[outermost] / 2, values[end], clipped[end])
        else:
            clipped[end] = values[end].clip(usual[end] - 1.5 * noise, usual[end] + 1.5 * noise)
    return np.asarray(clipped)


def _other_starts(values: Array, earlier: int, start: int, end: int) -> tuple[int, ...]:
    def error(split: int) -> float:
        return float(sum(np.var(part) * len(part) for part in (values[earlier:split], values[split:end])))

    near = [split for split in (start - 1, start + 1, start - 2, start + 2) if start and earlier < split < end]
    return tuple(split for split in near if error(split) < error(start) + _PLAUSIBLE)
