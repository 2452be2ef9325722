"""Joins two sides' frames, runs a judge over them, and keeps a few bytes per frame of what it says."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xcheck.records.evidence import ScoreChange
from xcheck.records.noise import Noise, Scale
from xcheck.records.tensors import Array
from xcheck.tasks.judge import Judge, NoiseBlock
from xcheck.tasks.score import Score

NONFINITE = "nonfinite"
_EMPTY = np.zeros(0)


class Join(NamedTuple):
    """The positions of the common frames, in A's order."""

    in_a: Array
    in_b: Array

    @property
    def is_ordered(self) -> bool:
        return bool(np.all(self.in_b[1:] > self.in_b[:-1]))

    def only(self, keep: Array) -> "Join":
        return Join(self.in_a[keep], self.in_b[keep])


def same_order(frames: int) -> Join:
    positions = np.arange(frames, dtype=np.int32)
    return Join(positions, positions)


def join_keys(keys_a: Array, keys_b: Array) -> Join:
    if not len(keys_a) or not len(keys_b):
        return same_order(0)
    order_a, order_b = np.argsort(keys_a).astype(np.int32), np.argsort(keys_b).astype(np.int32)
    # Searching for sorted keys walks memory in order, which is several times faster on a million.
    slots = np.searchsorted(keys_b[order_b], keys_a[order_a]).clip(max=len(keys_b) - 1)
    partner = np.empty(len(keys_a), np.int32)
    partner[order_a] = order_b[slots]
    in_a = np.flatnonzero(keys_b[partner] == keys_a).astype(np.int32)
    return Join(in_a, partner[in_a])


@dataclass(frozen=True)
class Measurement:
    judge: Judge
    join: Join
    kinds: tuple[str, ...]
    marks: Array  # per frame, a bit for each of `kinds`
    distance: Array
    noise: dict[str, Noise]

    def having(self, *kinds: str) -> Array:
        return np.asarray(self.marks & sum(1 << self.kinds.index(kind) for kind in set(kinds) & set(self.kinds)) != 0)

    def count(self, *kinds: str) -> int:
        return int(np.count_nonzero(self.having(*kinds)))

    @property
    def flagging(self) -> tuple[str, ...]:
        return (NONFINITE, *(self.judge.criteria.flag or self.judge.kinds))

    @property
    def mean_distance(self) -> float | None:
        known = self.distance[np.isfinite(self.distance)]
        return float(known.mean(dtype=np.float64)) if len(known) else None

    @cached_property
    def scores(self) -> tuple[Score, Score] | None:
        return self.judge.scores(*self.join)

    @property
    def figures(self) -> tuple[dict[str, float], dict[str, float]]:
        """Each side's every score against ground truth."""
        a, b = (score.figures for score in self.scores) if self.scores else ({}, {})
        return a | self.judge.findings.accuracy[0].figures, b | self.judge.findings.accuracy[1].figures

    @cached_property
    def score_change(self) -> ScoreChange | None:
        return self.scores[0].change_to(self.scores[1]) if self.scores else None

    def kinds_of(self, frame: int) -> tuple[str, ...]:
        marks = int(self.marks[frame])
        return tuple(
            kind for bit, kind in enumerate(self.kinds) if marks >> bit & 1 and kind not in self.judge.counted_kinds
        )

    def worst(self, count: int | None) -> Array:
        """Flagged frames, as indices into the join: the not finite, then those of a grave kind, each by distance."""
        flagged, found = self.having(*self.flagging), []
        for group in (self.having(NONFINITE), self.having(*self.judge.grave_kinds), flagged):
            frames = np.flatnonzero(group & flagged)
            flagged = flagged & ~group
            keys = -np.nan_to_num(self.distance[frames])
            if count is not None and count < len(frames):
                near = keys <= np.partition(keys, count)[count]
                frames, keys = frames[near], keys[near]
            found.append(frames[np.argsort(keys, kind="stable")])
        return np.concatenate(found)[:count]


def measure(judge: Judge, join: Join) -> Measurement:
    kinds = (NONFINITE, *judge.kinds, *judge.counted_kinds)
    marks, distance = np.zeros(len(join.in_a), np.uint16), np.empty(len(join.in_a), np.float32)
    noise: dict[str, _NoiseTotals] = {}
    step = judge.block_frames()
    for start in range(0, len(marks), step):
        part = slice(start, start + step)
        block = judge.judge(join.in_a[part], join.in_b[part])
        for kind, marked in block.marks.items():
            marks[part] |= marked.astype(np.uint16) << kinds.index(kind)
        with np.errstate(over="ignore"):
            distance[part] = block.distance
        for name, found in block.noise.items():
            if name not in noise:
                noise[name] = _NoiseTotals(judge.a.experiment.frames)
            noise[name].add(join.in_a[part], found)
    marks[marks & 1 == 1] = 1  # a frame that is not finite has no other kind
    judge.conclude()
    totals = {name: found.noise(judge.findings.scales[name]) for name, found in noise.items()}
    return Measurement(judge, join, kinds, marks, distance, totals)


class _NoiseTotals:
    def __init__(self, frames: int) -> None:
        self._typical, self._extreme, self._moments = np.full(frames, np.nan), _EMPTY, np.zeros((3, 0))
        self._counts = Counter[str]()

    def add(self, positions: Array, block: NoiseBlock) -> None:
        self._typical[positions] = block.typical
        self._counts.update(block.counts)
        if block.extreme is not None:
            if not len(self._extreme):
                self._extreme = np.full(len(self._typical), np.nan)
            self._extreme[positions] = block.extreme
        if block.moments is not None:
            self._moments = self._moments + block.moments if self._moments.size else block.moments

    def noise(self, scale: Scale) -> Noise:
        frames = max(1, int(np.count_nonzero(np.isfinite(self._typical))))
        bias, spread, square = self._moments / frames
        error = np.sqrt((square - bias**2).clip(0) / max(frames - 1, 1))
        return Noise(scale, self._typical, self._extreme, bias, error, spread, dict(self._counts))
