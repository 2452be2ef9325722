"""Scores one side's outputs against boxes or masks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np

from xcheck.records.tensors import Array
from xcheck.records.truth import FrameTruth, Truth
from xcheck.tasks.judge import BLOCK_BYTES, Frames
from xcheck.tasks.score import Score

# Frames that have ground truth: their positions in the reference and in the scored side, and that truth.
TruthBlock = tuple[Array, Array, list[FrameTruth]]


class Scorer(ABC):
    side: Frames

    @abstractmethod
    def fit(self, truth: Truth) -> Truth:
        """With the numbering of classes that the outputs bear out, and a doubt if none does."""

    @abstractmethod
    def score(self, truth: Truth, blocks: Iterable[TruthBlock]) -> Score | None:
        """None if the blocks hold nothing to be found."""

    def own_score(self, truth: Truth) -> Score | None:
        every = np.arange(len(self.side))
        return self.score(truth, _blocks(self.side, self.side, every, every, every))

    def sample(self, most: int) -> Iterator[TruthBlock]:
        """Its own frames, evenly apart."""
        spread = np.unique(np.linspace(0, len(self.side) - 1, most).astype(np.int64))
        blocks = _blocks(self.side, self.side, spread, spread, spread)
        if first := next(blocks, None):
            yield first
            yield from blocks
        else:  # few frames have any
            every = np.arange(len(self.side))
            yield from _blocks(self.side, self.side, every, every, every)


def paired_scores(a: Scorer, b: Scorer, in_a: Array, in_b: Array, kind: str) -> tuple[Score, Score] | None:
    """Against the reference's ground truth, or else the port's."""
    for owner, in_owner in ((a.side, in_a), (b.side, in_b)):
        truth = owner.experiment.truth
        if truth and truth.kind == kind and truth.classes is not None:
            ours, theirs = (
                scorer.score(truth, _blocks(scorer.side, owner, at, in_owner, in_a))
                for scorer, at in ((a, in_a), (b, in_b))
            )
            return (ours, theirs) if ours and theirs else None
    return None


def _blocks(side: Frames, owner: Frames, in_side: Array, in_owner: Array, in_a: Array) -> Iterator[TruthBlock]:
    """The owner's truth, placed as `side` saw each image, where it says."""
    step = side.frames_within(BLOCK_BYTES)
    for start in range(0, len(in_side), step):
        part = slice(start, start + step)
        truths = owner.truths(in_owner[part])
        seen = truths if side is owner else side.truths(in_side[part])
        kept = np.flatnonzero([truth is not None for truth in truths])
        placed = [
            truth.placed(own.size, own.input_size, own.window) if own and own is not truth else truth
            for truth, own in zip(truths, seen)
            if truth
        ]
        if placed:
            yield in_a[part][kept], in_side[part][kept], placed
