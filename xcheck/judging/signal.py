"""The signal of a reference: how far apart its answers to different frames are.

A distance means something only beside it. A port that is about as far from the reference as an answer to another
frame is has nothing to do with its input, whatever the tolerance or the yardstick.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xcheck.judging.measurement import Join
from xcheck.judging.pair import Pair
from xcheck.judging.yardstick import comparable, mean_distance
from xcheck.records.errors import InputError
from xcheck.records.noise import Noise
from xcheck.records.tensors import Array
from xcheck.tasks.judge import sample_of

# Of the signal. Sound 8-bit ports of a fragile network reach a third, and ruined ones begin at two thirds.
UNRELATED_SHARE = 0.5


class Contrast(NamedTuple):
    output: str
    measure: str
    distance: float
    signal: float

    def __str__(self) -> str:
        return f"a mean {self.measure} of {self.distance:.3g}, where answers to different frames have {self.signal:.3g}"


class Signal:
    """Measured on a sample of the frames, and on all of them before anything is held against a port."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.sample = sample_of(pair.a, len(pair))

    @cached_property
    def sampled(self) -> dict[str, float]:
        return self._measure(self._pair.join.in_a[self.sample])

    @cached_property
    def whole(self) -> dict[str, float]:
        return self.sampled if len(self.sample) == len(self._pair) else self._measure(self._pair.join.in_a)

    def drowned_by(self, noise: Mapping[str, Noise], share: float = UNRELATED_SHARE) -> Contrast | None:
        """The first output whose distance is beyond its precision and beyond this share of the signal."""
        for name in comparable(noise, noise):
            distance, scale = mean_distance(noise[name].typical), noise[name].scale
            is_suspect = distance > scale.floor and distance > share * self.sampled.get(name, np.inf)
            if is_suspect and distance > share * self.whole.get(name, np.inf):
                return Contrast(name, scale.measure, distance, self.whole[name])
        return None

    def _measure(self, positions: Array) -> dict[str, float]:
        # Each frame meets a distant one, since neighbors are often alike. Wrapping around keeps the reads in order.
        others = np.roll(positions, len(positions) // 2)
        pair = self._pair
        itself = Pair(pair.a, pair.a.twin(), Join(positions, others), pair.criteria.for_other_port(), pair.mask)
        try:
            noise = itself.measure(noise=True).noise
        except InputError:  # only the port's form told how to read the reference
            return {}
        return {name: mean_distance(found.typical) for name, found in noise.items() if np.isfinite(found.typical).any()}
