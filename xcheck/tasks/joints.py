"""Joint against joint, for objects that are already paired: a pose model's, or those in a detector's boxes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xcheck.numerics.precision import relative_precision
from xcheck.numerics.statistics import binomial_cdf
from xcheck.records.errors import counted
from xcheck.records.evidence import Gate
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array, TensorSpec

DEFAULT_SHIFT = 0.02
JOINT, JOINT_SCORE = "joint", "joint_score"
_LEAST_SIZE = 0.02  # of the largest coordinate, for joints that lie on one spot
_FARTHEST = 0.5  # a joint that jumps to another person is no more wrong for that person standing far away
_LARGEST_DRIFT = 0.05  # so that the few joints which jump do not drown a small shift of them all
# Noise takes a joint for another now and then. A port with their order wrong does so in most objects.
_NOISY_CONFUSION, _SURE, _MOST_NAMED = 0.25, 1e-4, 4


@dataclass(frozen=True)
class JointRules:
    max_shift: float
    min_score: float
    delta: float


class Pose(NamedTuple):
    """One object."""

    places: Array  # joints x coordinates
    scores: Array  # 1 where the model gives none

    @classmethod
    def of(cls, rows: Array, *, has_scores: bool) -> "Pose":
        return cls(rows[:, :-1], rows[:, -1]) if has_scores else cls(rows, np.ones(len(rows)))

    @property
    def size(self) -> float:
        """The diagonal of the box around its joints."""
        return max(float(np.linalg.norm(np.ptp(self.places, axis=0))), _LEAST_SIZE * np.abs(self.places).max(), 1e-9)


class PosePair:
    def __init__(self, a: Pose, b: Pose, rules: JointRules) -> None:
        self.a, self.b, self._rules = a, b, rules
        self.offsets = (b.places - a.places) / a.size
        self.shifts = np.linalg.norm(self.offsets, axis=1)
        self.counts = a.scores >= rules.min_score  # the place of a joint that the reference cannot see is a guess
        self.is_moved = self.counts & (self.shifts > rules.max_shift)
        self.gaps = np.where(self.counts | (b.scores >= rules.min_score), np.abs(b.scores - a.scores), 0)

    @property
    def kinds(self) -> list[str]:
        found = {JOINT: self.is_moved.any(), JOINT_SCORE: (self.gaps > self._rules.delta).any()}
        return [kind for kind, holds in found.items() if holds]

    @property
    def worst_shift(self) -> float:
        return float(self.shifts[self.counts].max(initial=0))

    def lines(self) -> Iterator[str]:
        """The furthest joints first."""
        for joint in np.argsort(-self.shifts, kind="stable"):
            if self.is_moved[joint]:
                a, b = (",".join(f"{value:.4g}" for value in side.places[joint]) for side in (self.a, self.b))
                yield f"joint {joint}: {a} against {b}, {self.shifts[joint]:.0%} of the size"
        for joint in np.flatnonzero(self.gaps > self._rules.delta):
            yield f"joint {joint}: score {self.a.scores[joint]:.2f} against {self.b.scores[joint]:.2f}"

    def errors(self) -> Array:
        """For yardsticks, and free of the tolerances: joints x (each coordinate's offset, then the score's)."""
        capped = self.offsets * (_FARTHEST / self.shifts.clip(_FARTHEST))[:, None]
        return np.column_stack([capped * self.a.scores.clip(0, 1)[:, None], self.b.scores - self.a.scores])


def joint_distance(pairs: list[PosePair]) -> tuple[float, Array]:
    """One frame's: the mean of its joints' errors, and each one's with its sign; then the drift of them all."""
    errors = np.array([pair.errors() for pair in pairs])
    sizes = np.linalg.norm(errors[..., :-1], axis=-1) + np.abs(errors[..., -1])
    drifts = [pair.offsets.clip(-_LARGEST_DRIFT, _LARGEST_DRIFT) * pair.a.scores.clip(0, 1)[:, None] for pair in pairs]
    return float(sizes.mean()), np.concatenate([errors.mean(axis=0).T.ravel(), np.mean(drifts, axis=(0, 1))])


class JointTotals:
    def __init__(self, joints: int, rules: JointRules) -> None:
        self._rules = rules
        self._counted, self._moved, self._shifts = np.zeros((3, joints))
        self._worst_shift = self._worst_gap = 0.0
        # For the port's joint in each row and the reference's in each column: how often it could lie there, and did.
        self._apart, self._taken_for = np.zeros((2, joints, joints), np.int32)

    def add(self, pair: PosePair) -> None:
        self._counted += pair.counts
        self._moved += pair.is_moved
        self._shifts += pair.counts * pair.shifts.clip(max=1)
        self._worst_shift = max(self._worst_shift, pair.worst_shift)
        self._worst_gap = max(self._worst_gap, float(pair.gaps.max()))
        own, across = (np.linalg.norm(side.places[:, None] - pair.a.places, axis=-1) for side in (pair.a, pair.b))
        is_apart = pair.counts[:, None] & (own > 2 * self._rules.max_shift * pair.a.size) & (own > 0)
        self._apart += is_apart
        self._taken_for += is_apart & (across < own / 2)

    @property
    def counted(self) -> int:
        return int(self._counted.sum())

    def metrics(self) -> dict[str, Any]:
        if not self.counted:
            return {"joints": 0}
        means = self._shifts / self._counted.clip(1)
        return {
            "joints": self.counted,
            "joint_agreement": 1 - self._moved.sum() / self.counted,
            "mean_shift": self._shifts.sum() / self.counted,
            "worst_shift": self._worst_shift,
            "worst_joint": f"joint {means.argmax()}" if means.any() else None,
            "max_joint_score_delta": self._worst_gap,
            "by_joint": [
                {"joint": joint, "counted": int(count), "moved": int(moved), "mean_shift": mean if count else None}
                for joint, (count, moved, mean) in enumerate(zip(self._counted, self._moved, means.tolist()))
            ],
        }

    def gates(self, a: str, b: str) -> Iterator[Gate]:
        """A few joints in each other's place hardly raise a mean that is noisy already."""
        found = {}
        for joint, other in enumerate((self._taken_for / (self._apart + 1)).argmax(axis=1).tolist()):
            hits, trials = int(self._taken_for[joint, other]), int(self._apart[joint, other])
            if 2 * hits > trials and binomial_cdf(trials - hits, trials, 1 - _NOISY_CONFUSION) < _SURE:
                found[f"joint {joint}"] = f"its {joint} where {a} has {other} ({hits:,} of {trials:,} times)"
        if found:
            places = ", ".join(list(found.values())[:_MOST_NAMED])
            detail = f"{b} puts {counted(len(found), 'joint')} in another's place: {places}. Check their order."
            yield Gate("swapped_joints", "fail", len(found), 0, "max", detail, subjects=tuple(found))


def joint_scale(reference: TensorSpec, joints: int, coordinates: int) -> Scale:
    floor = 10 * relative_precision(reference)  # an object's size is far smaller than its coordinates
    nouns = [*(f"coordinate {axis} of joint" for axis in range(coordinates)), "the score of joint"]
    drifts = ((f"coordinate {axis} of all joints", 0, 1) for axis in range(coordinates))
    return Scale("joint distance", floor, floor, floor, slices=(*((noun, 0, joints) for noun in nouns), *drifts))
