"""How an output holds joints, and which of the port's objects is which of the reference's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.numerics.assignment import best_pairs
from xcheck.records.tensors import Array, TensorSpec
from xcheck.tasks.joints import Pose

_VALUES = (2, 3)  # of a joint: two coordinates, and then a score or a third
_SMALLEST_MAP = 4
_OVERSHOOT = 0.02


def holds_joints(spec: TensorSpec) -> bool:
    return _are_rows(spec.shape) or _joint_axis(spec.shape) is not None


def _long_axes(shape: Sequence[int | None]) -> list[int | None]:
    return [size for size in shape if size != 1]


def _are_rows(shape: Sequence[int | None]) -> bool:
    return len(shape) >= 2 and shape[-1] in _VALUES and bool(shape[-2]) and len(_long_axes(shape[:-2])) <= 1


def _joint_axis(shape: Sequence[int | None]) -> int | None:
    """Of heat maps: the one beside a square picture, or else the shorter of the outer two."""
    sizes = [size or 0 for size in _long_axes(shape)]
    if len(sizes) != 3 or not all(sizes):
        return None
    first, middle, last = sizes
    axis = 0 if middle == last else 2 if first == middle else 0 if first < last else 2
    return axis if min(middle, sizes[2 - axis]) >= _SMALLEST_MAP else None


@dataclass(frozen=True)
class PoseForm:
    spec: TensorSpec
    joints: int
    has_scores: bool
    map_axis: int | None = None

    @classmethod
    def of(cls, spec: TensorSpec, frames: Iterable[Array]) -> "PoseForm":
        """A third value is a score if it stays within 0 to 1 in these frames, and otherwise a depth."""
        axis, sizes = _joint_axis(spec.shape), _long_axes(spec.shape)
        # Two or three square maps, with the joints last, also have the shape of rows.
        if axis is not None and (not _are_rows(spec.shape) or sizes[0] == sizes[1]):
            return cls(spec, sizes[axis] or 0, True, axis)
        is_depth = any((np.abs(spec.dequantize(frame)[..., -1] - 0.5) > 0.5 + _OVERSHOOT).any() for frame in frames)
        return cls(spec, spec.shape[-2] or 0, spec.shape[-1] == 3 and not is_depth)

    @property
    def coordinates(self) -> int:
        return 2 if self.has_scores else self.spec.shape[-1] or 0

    @property
    def words(self) -> str:
        if self.map_axis is not None:
            return f"heat maps of {self.joints:,} joints"
        return f"{self.joints:,} joints of {self.coordinates} coordinates{' and a score' if self.has_scores else ''}"

    def fits(self, frame: Array) -> bool:
        """Whether a frame of the other side has this form, with any number of objects."""
        if self.map_axis is not None:
            return _long_axes(frame.shape) == _long_axes(self.spec.shape)
        is_flat = frame.size == max(frame.shape, default=0) == self.joints * (self.spec.shape[-1] or 0)
        return frame.shape[-2:] == self.spec.shape[-2:] or is_flat or not frame.size

    def poses(self, values: Array) -> list[Pose]:
        """Without padding, which is all zeros."""
        if self.map_axis is None:
            objects = values.reshape(-1, self.joints, self.spec.shape[-1] or 0)
            return [Pose.of(rows, has_scores=self.has_scores) for rows in objects if rows.any()]
        maps = np.moveaxis(values.squeeze(), self.map_axis, 0)
        flat = maps.reshape(self.joints, -1)
        y, x = np.unravel_index(flat.argmax(axis=1), maps.shape[1:])
        return [Pose(np.column_stack([x, y]).astype(float), flat.max(axis=1))]


def paired_poses(a: Sequence[Pose], b: Sequence[Pose]) -> list[tuple[int, int]]:
    """As many pairs as there can be, and of those the nearest."""
    weights = [[1 + 1 / (1 + np.linalg.norm(y.places - x.places, axis=1).mean() / x.size) for y in b] for x in a]
    return best_pairs(np.array(weights).reshape(len(a), len(b)))
