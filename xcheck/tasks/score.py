"""How well one side does against ground truth, frame by frame."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xcheck.numerics.statistics import SIGNIFICANCE, binomial_cdf, mcnemar_p
from xcheck.records.tensors import Array

# Shares of the way from chance to perfection. Labels that are off by one class still get a few percent.
_WORTHLESS, _USEFUL = 0.05, 0.5
_SURE = 0.01


@dataclass(frozen=True)
class Score:
    positions: Array  # of the reference's frames that have a label
    is_right: Array
    chance: float  # the accuracy of guessing

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())

    @property
    def is_at_chance(self) -> bool:
        """It may be worthless, and there are frames enough to rule out that it is useful."""
        right, frames = int(self.is_right.sum()), len(self.is_right)
        worthless, useful = (self.chance + share * (1 - self.chance) for share in (_WORTHLESS, _USEFUL))
        may_be_worthless = 1 - binomial_cdf(right - 1, frames, worthless) > _SURE
        return may_be_worthless and binomial_cdf(right, frames, useful) < _SURE


class Loss(NamedTuple):
    before: float
    after: float
    p: float  # McNemar's

    @property
    def is_beyond_chance(self) -> bool:
        return self.after < self.before and self.p < SIGNIFICANCE


def lost_to(better: Score, worse: Score) -> Loss:
    """Over the frames that both have."""
    _, in_better, in_worse = np.intersect1d(better.positions, worse.positions, return_indices=True)
    if not len(in_better):
        return Loss(0.0, 0.0, 1.0)
    before, after = better.is_right[in_better], worse.is_right[in_worse]
    p = mcnemar_p(int((before & ~after).sum()), int((after & ~before).sum()))
    return Loss(float(before.mean()), float(after.mean()), p)
