"""Two profiles: how much slower B is, and which ops made it so."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from xcheck.checks.timing.noise import Difference, allowance, by_machine_speed, difference, levels, relative_difference
from xcheck.checks.timing.op_pairing import Pair, backend_of, pair_groups, pair_ops, type_of
from xcheck.checks.timing.profile_summary import merged, timing_of, totals
from xcheck.checks.timing.timings import Tree, average
from xcheck.records.profile import Profile
from xcheck.records.profile_report import OpChange, Slowdown
from xcheck.records.tensors import Array
from xcheck.records.timing import OpSamples

_TIMER_RESOLUTION_US = 1.0
_MOST_NAMES = 4


class _Side:
    def __init__(self, profile: Profile, other: Profile) -> None:
        self.profile, self.tree = profile, Tree(profile.events)
        self.totals = totals(self.tree)
        self.op_units = {op.unit for op in self.tree.ops}
        self.main_unit = "cycles" if "cycles" in self.op_units else "us"
        # Another tool's averages must not be held against the quiet end of our samples.
        self._quiet = bool(profile.blocks and other.blocks)
        self._frames = (profile.frames_per_inference or 1) if batches_differ(profile, other) else 1

    def levels(self, events: Sequence[OpSamples]) -> Array:
        return levels(events, self.profile.blocks, self._quiet) / self._frames

    def ops(self, unit: str) -> list[OpSamples]:
        return [op for op in self.tree.ops if op.unit == unit]


def batches_differ(a: Profile, b: Profile) -> bool:
    """Times are then compared per frame. An imported profile is taken to be of one frame."""
    return (a.frames_per_inference or 1) != (b.frames_per_inference or 1)


class Changes:
    def __init__(self, a: Profile, b: Profile, same_machine: bool) -> None:
        self._a, self._b = _Side(a, b), _Side(b, a)
        self._matching = by_machine_speed(a, b) if same_machine else None
        self.drift = float(np.median(self._matching.drift)) if self._matching else 1.0
        self.allowance = allowance([*self._a.tree.ops, *self._b.tree.ops])
        self.has_ops = bool(self._a.op_units and self._b.op_units)
        self.by_share = self.has_ops and self._a.main_unit != self._b.main_unit

    def slowdown(self) -> Slowdown | None:
        """None where the two sides have no total in the same unit."""
        a, b = self._a, self._b
        if a.profile.latency and b.profile.latency:
            return self._slowdown("latency", [a.profile.latency], [b.profile.latency])
        for unit in ("us", "cycles"):
            ours, theirs = (side.tree.outermost(unit) or _latency(side.profile, unit) for side in (a, b))
            if ours and theirs:
                return self._slowdown("total", ours, theirs)
        return None

    def _slowdown(self, measure: str, ours: Sequence[OpSamples], theirs: Sequence[OpSamples]) -> Slowdown | None:
        a, b = self._a.levels(ours), self._b.levels(theirs)
        if np.median(a) <= 0 or np.median(b) <= 0:
            return None
        found = relative_difference(np.maximum(a, a.max() * 1e-6), b, self._matching, self.allowance)
        beyond_noise = min(max(found.low, 0.0), found.high)
        estimate = found.b / found.a - 1
        return Slowdown(measure, ours[0].unit, found.a, found.b, estimate, *found.interval, found.noise, beyond_noise)

    def ops(self, by: str) -> tuple[OpChange, ...]:
        """The largest change first. Where both units occur, each change is weighed against the total in its own."""
        if not self.has_ops:
            return ()
        units = [(self._a.main_unit, self._b.main_unit)] if self.by_share else [("cycles",) * 2, ("us",) * 2]
        ranked = []
        for unit_a, unit_b in units:
            ours, theirs = self._a.ops(unit_a), self._b.ops(unit_b)
            pairs = pair_ops(ours, theirs) if by == "op" else pair_groups(ours, theirs, by)
            scales = [self._scale(self._a, ours), self._scale(self._b, theirs)]
            changes = [self._change(pair, by, *scales) for pair in pairs]
            moved = sum(abs(change.change) for change in changes)
            whole = max((s.totals[unit_b].statistics.avg for s in (self._a, self._b) if unit_b in s.totals), default=0)
            for change in changes:
                part = abs(change.change) / moved if moved else None
                ranked.append((abs(change.change) / (whole or 1), dataclasses.replace(change, part=part)))
        return tuple(change for _, change in sorted(ranked, key=lambda entry: -entry[0]))

    def _scale(self, side: _Side, ops: Sequence[OpSamples]) -> float:
        """What turns a side's times into the figures that are compared."""
        whole = sum(float(np.median(side.levels([op]))) for op in ops) if self.by_share else 1.0
        return 1 / whole if whole else 0.0

    def _difference(self, pair: Pair, scale_a: float, scale_b: float) -> Difference:
        ours = self._a.levels(pair.a) * scale_a if pair.a else np.zeros_like(self._b.levels(pair.b))
        theirs = self._b.levels(pair.b) * scale_b if pair.b else np.zeros_like(ours)
        if self.by_share:
            return difference(ours, theirs)
        resolution = _TIMER_RESOLUTION_US if (pair.b or pair.a)[0].unit == "us" else 0.0
        return difference(ours, theirs, self._matching, resolution)

    def _change(self, pair: Pair, by: str, scale_a: float, scale_b: float) -> OpChange:
        side, ops = (self._b, pair.b) if pair.b else (self._a, pair.a)
        timing = timing_of(merged(ops, _name(pair, by)), "op", side.totals)
        found = self._difference(pair, scale_a, scale_b)
        return OpChange(
            **vars(timing),
            a_ops=tuple(op.name for op in pair.a),
            b_ops=tuple(op.name for op in pair.b),
            paired_by=pair.paired_by,
            a=found.a,
            b=found.b,
            change=found.b - found.a,
            low=found.interval[0],
            high=found.interval[1],
            noise=found.noise,
            part=None,
        )


def _latency(profile: Profile, unit: str) -> list[OpSamples]:
    return [profile.latency] if profile.latency and unit == "us" else []


def _name(pair: Pair, by: str) -> str:
    ops = pair.b or pair.a
    if by == "backend":
        return backend_of(ops[0])
    if by == "type" or (pair.paired_by == "type" and len(ops) > 1):
        return type_of(max(ops, key=average))
    names = [op.name for op in ops]
    return " + ".join(names) if len(names) <= _MOST_NAMES else f"{names[0]} and {len(names) - 1:,} more"
