"""How well one side does against ground truth, and how that changes from one side to another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from xcheck.numerics.statistics import accuracy_change_interval, binomial_cdf, mcnemar_p
from xcheck.records.evidence import ScoreChange
from xcheck.records.experiment import SCORE_LABELS
from xcheck.records.tensors import Array

# Shares of the way from chance to perfection. Labels that are off by one class still get a few percent.
_WORTHLESS, _USEFUL = 0.05, 0.5
_SURE = 0.01


class Score(ABC):
    """A share, of which more is better."""

    metric: ClassVar[str]
    test: ClassVar[str]  # the name of the test behind a change's `p`
    cure: ClassVar[str]  # what to check where it is at chance
    positions: Array  # of the reference's frames that have ground truth
    chance: float  # what answers that ignore the input get

    @property
    def label(self) -> str:
        return SCORE_LABELS[self.metric]

    @property
    @abstractmethod
    def value(self) -> float: ...

    @property
    @abstractmethod
    def is_at_chance(self) -> bool:
        """It may be worthless, and there are frames enough to rule out that it is useful."""

    def change_to(self, other: Self) -> ScoreChange | None:
        """Over the frames that both have, if any."""
        _, ours, theirs = np.intersect1d(self.positions, other.positions, return_indices=True)
        return self._change(ours, other, theirs) if len(ours) else None

    @abstractmethod
    def _change(self, ours: Array, other: Self, theirs: Array) -> ScoreChange:
        """`ours` and `theirs` index each side's `positions`."""


@dataclass(frozen=True)
class HitRate(Score):
    """The share of frames that are right."""

    metric = "top1"
    test = "McNemar"
    cure = "Check its --preprocess, its labels and its --class-offset."

    positions: Array
    is_right: Array
    chance: float

    @property
    def value(self) -> float:
        return float(self.is_right.mean())

    @property
    def is_at_chance(self) -> bool:
        right, frames = int(self.is_right.sum()), len(self.is_right)
        worthless, useful = (self.chance + share * (1 - self.chance) for share in (_WORTHLESS, _USEFUL))
        may_be_worthless = 1 - binomial_cdf(right - 1, frames, worthless) > _SURE
        return may_be_worthless and binomial_cdf(right, frames, useful) < _SURE

    def _change(self, ours: Array, other: Self, theirs: Array) -> ScoreChange:
        before, after = self.is_right[ours], other.is_right[theirs]
        lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
        low, high = accuracy_change_interval(lost, gained, len(before))
        values = float(before.mean()), float(after.mean())
        return ScoreChange(self.metric, self.label, *values, low, high, len(before), mcnemar_p(lost, gained), self.test)
