"""Recognizes how a segmentation output holds its classes, and turns it into a map of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.records.errors import InputError
from xcheck.records.tensors import Array, TensorSpec


@dataclass(frozen=True)
class MapForm:
    """Scores along an axis, one channel with a threshold, or with neither, the classes themselves."""

    spec: TensorSpec
    class_axis: int | None = None  # counted from the end
    threshold: float | None = None

    @property
    def class_count(self) -> int | None:
        if self.class_axis is not None:
            return self.spec.shape[self.class_axis]
        return None if self.threshold is None else 2

    def __str__(self) -> str:
        if self.class_axis is not None:
            return f"scores of {self.class_count} classes on its {'last' if self.class_axis == -1 else 'first'} axis"
        return "a map of classes" if self.threshold is None else f"a mask of the values above {self.threshold:g}"

    def classes(self, frame: Array) -> Array:
        """One frame's class per pixel, without axes of length 1. The lowest class wins a tie."""
        if self.class_axis is not None:
            found = frame.argmax(axis=self.class_axis)
        elif self.threshold is not None:
            found = self.spec.dequantize(frame) > self.threshold
        else:
            found = frame if self.spec.scale is None else self.spec.dequantize(frame)
        return np.asarray(np.squeeze(found), np.int64)


def class_map(frame: Array, spec: TensorSpec, class_count: int = 0) -> Array:
    """One native frame as a map of classes, for a picture."""
    return map_form(spec, [frame], class_count).classes(np.nan_to_num(frame))


def holds_pixels(spec: TensorSpec) -> bool:
    return len(_long_axes(spec)) >= (1 if _holds_indices(spec) else 2)


def map_form(
    spec: TensorSpec, frames: Iterable[Array], class_count: int = 0, pixels: Sequence[int | None] = ()
) -> MapForm:
    """`frames` are read only if the shape and type do not tell. The last two arguments settle a doubt, if known."""
    if _holds_indices(spec) and (len(_long_axes(spec)) < 3 or np.dtype(spec.dtype).itemsize > 2):
        return MapForm(spec)
    if len(_long_axes(spec)) >= 3:
        return MapForm(spec, class_axis=_class_axis(spec, class_count, pixels))
    are_whole, are_shares = True, True
    for frame in frames:
        values = spec.dequantize(frame)
        values = values[np.isfinite(values)]
        are_whole = are_whole and bool((values == np.rint(values)).all())
        are_shares = are_shares and values.min(initial=0) >= -0.001 and values.max(initial=0) <= 1.001
        if not are_whole and not are_shares:
            return MapForm(spec, threshold=0.0)
    return MapForm(spec) if are_whole else MapForm(spec, threshold=0.5)


def pixel_shape(spec: TensorSpec) -> list[int | None]:
    """The shape of an output that can only be one value per pixel; otherwise empty."""
    sizes = list(_long_axes(spec).values())
    return sizes if len(sizes) == 2 else []


def _class_axis(spec: TensorSpec, class_count: int, pixels: Sequence[int | None]) -> int:
    axes = _long_axes(spec)
    ends = {axis: size for axis in (min(axes), max(axes)) if (size := axes[axis])}
    others = {axis: [size for other, size in axes.items() if other != axis] for axis in ends}
    clues: tuple[Callable[[int], bool], ...] = (
        lambda axis: others[axis] == list(pixels),
        lambda axis: ends[axis] == class_count,
        lambda axis: len(set(others[axis])) == 1,  # the picture is square
        lambda axis: all(size is None or ends[axis] < size for size in others[axis]),
    )
    for clue in clues:
        if len(found := [axis for axis in ends if clue(axis)]) == 1:
            return found[0]
    raise InputError(
        f"The classes of {spec.name} ({spec}) could be on its first axis or its last. Record it with --classes, "
        "whose length tells, or with a --postprocess that gives a map of classes."
    )


def _long_axes(spec: TensorSpec) -> dict[int, int | None]:
    return {axis - len(spec.shape): size for axis, size in enumerate(spec.shape) if size != 1}


def _holds_indices(spec: TensorSpec) -> bool:
    return spec.scale is None and np.dtype(spec.dtype).kind in "biu"
