"""Finds the steps in one figure of a series, and whether its newest point lies in a regression."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from xcheck.features.compare.differences import shown_differences
from xcheck.features.history.metrics import LATENCY, TRENDS
from xcheck.features.history.result import LevelChange, Regression, SeriesPoint
from xcheck.numerics.steps import Level, levels
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import Array
from xcheck.store.repo import Repo

_LEAST_NOISE = 1e-3
_LEAST_SPIKE = math.log(1.25)
_MOST_TIMING_NOISE = 0.15  # that is assumed of a series too short to show its own
_BUSY_MACHINE = 2.0  # how many times slower other work can make a run
Settings = dict[str, tuple[str | None, str | None]]


def latency_levels(logarithms: Array) -> list[Level]:
    return levels(logarithms, min(_MOST_TIMING_NOISE, len(logarithms) ** -1.5), least_spike=_LEAST_SPIKE)


@dataclass
class Track:
    """The points that have a figure, and in which it can be compared."""

    store: Repo
    metric: str
    points: Sequence[SeriesPoint]
    frames: int  # of the smallest experiment

    @functools.cached_property
    def changes(self) -> list[LevelChange]:
        found, changes, earlier = self._levels(), [], 0
        for before, after in itertools.pairwise(found):
            starts = [start for start in (after.start, *after.other_starts) if start > earlier] or [earlier + 1]
            # Where noise leaves the night in doubt, the one on which more changed is likelier.
            earlier = max(starts, key=lambda start: len(_settings(*self._around(start))))
            changes.append(self._change(earlier, *map(self._value, (before, after))))
        return changes

    def regression(self) -> Regression | None:
        """Steps add up, from the best level since the last accepted point."""
        trend, worsening, first = TRENDS[self.metric], 0.0, None
        accepted = max((point.created for point in self.points if point.accepted_by), default="")
        for change in self.changes:
            if change.created > accepted and not change.blames_machine:
                worsening = max(0.0, worsening + trend.worsening(change.before, change.after))
                first = (first or change) if worsening > 0 else None
        if first is None or worsening <= math.log1p(trend.tolerated) + 1e-9:
            return None
        figures = f"{trend.words(first.before)} to {trend.words(self.changes[-1].after)}"
        return Regression(first.id, self.metric, f"{trend.label} went from {figures}, since {first.id[:8]}")

    def _levels(self) -> list[Level]:
        trend = TRENDS[self.metric]
        values = np.array([trend.scaled(point.metrics[self.metric]) for point in self.points])
        if self.metric == LATENCY:
            return latency_levels(values)
        # A score moves by whole frames, and one that comes and goes is noise.
        return levels(values, 0.35 / max(self.frames, 1) if trend.is_score else _LEAST_NOISE)

    def _value(self, level: Level) -> float:
        return float(np.median([point.metrics[self.metric] for point in self.points[level.start : level.end]]))

    def _around(self, start: int) -> tuple[Experiment, Experiment]:
        return self.store.find(self.points[start - 1].id), self.store.find(self.points[start].id)

    def _change(self, start: int, before: float, after: float) -> LevelChange:
        previous, first = self._around(start)
        settings, worsening = _settings(previous, first), TRENDS[self.metric].worsening(before, after)
        is_slight = self.metric == LATENCY and abs(worsening) < math.log(_BUSY_MACHINE)
        # The record of an import or of a device cannot show that its software is the same.
        is_unchanged = not settings and bool(first.provenance.model_hash and first.provenance.runtime_version)
        figures = (self.metric, before, after, worsening > 0)
        return LevelChange(first.id, previous.id, first.created, *figures, settings, is_slight and is_unchanged)


def _settings(a: Experiment, b: Experiment) -> Settings:
    found: Settings = {each.setting: (each.a, each.b) for each in shown_differences(a, b)}
    ours, theirs = a.provenance.data, b.provenance.data
    if ours and theirs and PurePath(ours).name != PurePath(theirs).name:
        found["data"] = ours, theirs
    return found | ({"frames": (str(a.frames), str(b.frames))} if a.frames != b.frames else {})
