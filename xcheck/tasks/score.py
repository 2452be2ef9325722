"""How well one side does against ground truth, and how that changes from one side to another."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from xcheck.numerics.statistics import accuracy_change_interval, binomial_cdf, jackknife, mcnemar_p
from xcheck.records.evidence import ScoreChange
from xcheck.records.experiment import SCORE_LABELS
from xcheck.records.tensors import Array

# Shares of the way from chance to perfection. Labels that are off by one class still get a few percent.
_WORTHLESS, _USEFUL = 0.05, 0.5
_SURE = 0.01
_GROUPS = 60  # of frames, each of which the jackknife leaves out in turn


class Score(ABC):
    """A share, of which more is better."""

    metric: ClassVar[str]
    test: ClassVar[str]  # the name of the test behind a change's `p`
    positions: Array  # of the reference's frames that have ground truth

    @property
    def label(self) -> str:
        return SCORE_LABELS[self.metric]

    @property
    @abstractmethod
    def value(self) -> float: ...

    @property
    def figures(self) -> dict[str, float]:
        """Its value, and any others that come with it, by their metrics."""
        return {self.metric: self.value}

    @property
    @abstractmethod
    def flaw(self) -> str | None:
        """Why the side or its ground truth is worthless, if it is, and what to check."""

    def change_to(self, other: Self) -> ScoreChange | None:
        """Over the frames that both have, if any."""
        _, ours, theirs = np.intersect1d(self.positions, other.positions, return_indices=True)
        return self._change(ours, other, theirs) if len(ours) else None

    @abstractmethod
    def _change(self, ours: Array, other: Self, theirs: Array) -> ScoreChange | None:
        """`ours` and `theirs` index each side's `positions`."""


@dataclass(frozen=True)
class HitRate(Score):
    """The share of frames that are right."""

    metric = "top1"
    test = "McNemar"

    positions: Array
    is_right: Array
    chance: float  # what answers that ignore the input get

    @property
    def value(self) -> float:
        return float(self.is_right.mean())

    @property
    def flaw(self) -> str | None:
        cure = "Check its --preprocess, its labels and its --class-offset."
        figures = f"Its {self.label} is {self.value:.1%}, and chance gives {self.chance:.1%}."
        return f"{figures} {cure}" if self.is_at_chance else None

    @property
    def is_at_chance(self) -> bool:
        """It may be worthless, and there are frames enough to rule out that it is useful."""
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


class PooledScore(Score):
    """One that is no mean over frames, such as mAP. Its interval comes from scoring again without some frames."""

    test = "jackknife"
    doubt: str | None

    @abstractmethod
    def figures_of(self, frames: Array) -> dict[str, float]:
        """`frames` masks `positions`. Empty if those hold nothing to be found."""

    @cached_property
    def figures(self) -> dict[str, float]:
        return self.figures_of(np.ones(len(self.positions), bool))

    @property
    def value(self) -> float:
        return self.figures[self.metric]

    @property
    def flaw(self) -> str | None:
        return self.doubt

    def _over(self, frames: Array) -> float:
        kept = np.zeros(len(self.positions), bool)
        kept[frames] = True
        return self.figures_of(kept).get(self.metric, np.nan)

    def _change(self, ours: Array, other: Self, theirs: Array) -> ScoreChange | None:
        before, after = self._over(ours), other._over(theirs)
        if np.isnan(after - before):
            return None
        groups = np.arange(len(ours)) % _GROUPS
        rests = (groups != group for group in np.unique(groups))
        changes = [other._over(theirs[rest]) - self._over(ours[rest]) for rest in rests]
        reach, p = jackknife(after - before, [] if np.isnan(changes).any() else changes)
        low, high = max(after - before - reach, -before), min(after - before + reach, 1 - before)
        return ScoreChange(self.metric, self.label, before, after, low, high, len(ours), p, self.test)
