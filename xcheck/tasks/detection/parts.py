"""What a detector may give beside each box: joints, or a mask. They are compared where the boxes are paired."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xcheck.records.evidence import Gate
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array, TensorSpec
from xcheck.tasks.detection.matching import CROSSED, BoxMatch
from xcheck.tasks.joints import JOINT, JOINT_SCORE, JointRules, JointTotals, Pose, PosePair, joint_distance, joint_scale

KEYPOINTS, MASKS, MASK = "keypoints", "masks", "mask"
PART_KINDS = (JOINT, JOINT_SCORE, MASK)
_FEWEST_PIXELS = 4  # a smaller difference is the edge of a tiny mask
_SPECK = 16  # pixels added to a mask's area when measuring noise, so that a speck's IoU does not count in full


class PartOutcome(NamedTuple):
    """Of one pair of boxes."""

    kinds: Sequence[str]
    lines: Sequence[str]
    stake: float  # from 0 to 1


class Part(ABC):
    """An output with an entry for each row of boxes."""

    def __init__(self, a: TensorSpec, b: TensorSpec) -> None:
        self.a, self.b = a, b
        self.shape = tuple(size or 0 for size in a.shape[-2:])

    def entries(self, spec: TensorSpec, frame: Array, rows: Array) -> Array | None:
        """Those of these rows. None unless it has them all, in the reference's shape."""
        if frame.size and frame.shape[-2:] != self.shape:
            return None
        every = frame.reshape(-1, *self.shape)
        return spec.dequantize(every[rows], np.float32) if len(every) > rows.max(initial=-1) else None

    @abstractmethod
    def compare(self, a: Array, b: Array, *, is_counted: bool) -> PartOutcome:
        """`is_counted` adds the pair to the totals."""

    @abstractmethod
    def distance(self, a: Array, b: Array) -> tuple[float, Array]:
        """Over one frame's pairs, for yardsticks: how far off they are, and an error for each slice of `scale`."""

    @abstractmethod
    def metrics(self) -> dict[str, Any]: ...

    @abstractmethod
    def scale(self) -> Scale: ...

    def gates(self, a: str, b: str) -> Iterator[Gate]:
        return iter(())


class JointPart(Part):
    def __init__(self, a: TensorSpec, b: TensorSpec, rules: JointRules) -> None:
        super().__init__(a, b)
        self._rules, self._totals = rules, JointTotals(self.shape[0], rules)

    def compare(self, a: Array, b: Array, *, is_counted: bool) -> PartOutcome:
        pair = self._pair(a, b)
        if is_counted:
            self._totals.add(pair)
        return PartOutcome(pair.kinds, [] if is_counted else list(pair.lines()), min(pair.worst_shift, 1))

    def distance(self, a: Array, b: Array) -> tuple[float, Array]:
        return joint_distance(list(map(self._pair, a, b)))

    def metrics(self) -> dict[str, Any]:
        return self._totals.metrics()

    def scale(self) -> Scale:
        return joint_scale(self.a, self.shape[0], 2)

    def gates(self, a: str, b: str) -> Iterator[Gate]:
        return self._totals.gates(a, b)

    def _pair(self, a: Array, b: Array) -> PosePair:
        ours, theirs = (Pose.of(rows.astype(float), has_scores=self.shape[1] == 3) for rows in (a, b))
        return PosePair(ours, theirs, self._rules)


class MaskPart(Part):
    def __init__(self, a: TensorSpec, b: TensorSpec, least_iou: float) -> None:
        super().__init__(a, b)
        self._least_iou, self._count, self._sum, self._worst = least_iou, 0, 0.0, 1.0

    def compare(self, a: Array, b: Array, *, is_counted: bool) -> PartOutcome:
        ours, theirs, differing, union = map(int, _areas(a, b))
        iou = 1 - differing / max(union, 1)
        if is_counted:
            self._count, self._sum, self._worst = self._count + 1, self._sum + iou, min(self._worst, iou)
        if iou >= self._least_iou or differing < _FEWEST_PIXELS:
            return PartOutcome((), (), 1 - iou)
        return PartOutcome((MASK,), (f"mask: IoU {iou:.2f}, {ours:,} pixels against {theirs:,}",), 1 - iou)

    def distance(self, a: Array, b: Array) -> tuple[float, Array]:
        ours, theirs, differing, union = _areas(a, b)
        return float(np.mean(differing / (union + _SPECK))), np.mean((theirs - ours) / (union + _SPECK), keepdims=True)

    def metrics(self) -> dict[str, Any]:
        return {"mean_mask_iou": self._sum / self._count, "worst_mask_iou": self._worst} if self._count else {}

    def scale(self) -> Scale:
        floor = 1e-3  # float noise turns a pixel of an edge now and then
        return Scale("mask distance", floor, bias_floor=floor, slices=(("the masks' area", 0, 1),))


def _areas(a: Array, b: Array) -> list[Array]:
    ours, theirs = a > 0.5, b > 0.5
    return [pixels.sum(axis=(-2, -1)) for pixels in (ours, theirs, ours ^ theirs, ours | theirs)]


def same_objects(outcomes: Sequence[BoxMatch]) -> list[tuple[int, int]]:
    """The pairs of boxes that both count."""
    lone = {"missed", "extra", CROSSED}
    return [(i, j) for i, j, _, kinds, _ in outcomes if i is not None and j is not None and not lone & set(kinds)]


def parts_among(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """By their names, where another output has as many rows."""

    def count(shape: Sequence[int | None]) -> list[int | None]:
        return [size for size in shape if size != 1]

    return [
        spec
        for spec in specs
        if len(spec.shape) >= 3 and all(spec.shape[-2:])
        if spec.name == MASKS or (spec.name == KEYPOINTS and spec.shape[-1] in (2, 3))
        if any(count(other.shape[:-1]) == count(spec.shape[:-2]) for other in specs if other is not spec)
    ]
