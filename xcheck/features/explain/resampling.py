"""Ways to resample and move a picture that --preprocess has no word for."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from xcheck.records.tensors import Array

Fill = Literal["edge", "constant", "wrap", "reflect"]
METHODS = {
    "corner-bilinear": "no half-pixel centers, as in TensorFlow 1",
    "aligned-bilinear": "align_corners",
}


def resampled(values: Array, plane: tuple[int, int], size: tuple[int, int], method: str) -> Array:
    """`size` is height and width, as `plane` names their axes."""
    for axis, new in zip(plane, size):
        old, index = values.shape[axis], np.arange(new)
        places = index * old / new if method == "corner-bilinear" else index * (old - 1) / max(new - 1, 1)
        values = _interpolated(values, axis, places)
    return values


def zoomed(values: Array, plane: tuple[int, int], share: float) -> Array:
    """The central share of each side, enlarged to the whole."""
    for axis in plane:
        middle = (values.shape[axis] - 1) / 2
        values = _interpolated(values, axis, middle + (np.arange(values.shape[axis]) - middle) * share)
    return values


def blurred(values: Array, plane: tuple[int, int], share: float) -> Array:
    """Each pixel takes this share from each of its neighbors, along each axis. A negative share sharpens."""
    for axis in plane:
        values = values * (1 - 2 * share) + share * sum(moved(values, {axis: step}, "reflect") for step in (1, -1))
    return values


def moved(values: Array, steps: Mapping[int, int], fill: Fill) -> Array:
    """By so many places along each axis."""
    pads, kept = [(0, 0)] * values.ndim, [slice(None)] * values.ndim
    for axis, step in steps.items():
        pads[axis] = max(step, 0), max(-step, 0)
        kept[axis] = slice(max(-step, 0), max(-step, 0) + values.shape[axis])
    return np.pad(values, pads, fill)[tuple(kept)]


def _interpolated(values: Array, axis: int, places: Array) -> Array:
    last = values.shape[axis] - 1
    places = np.clip(places, 0, last)
    below = places.astype(int)
    weights = (places - below).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))
    lower, upper = (np.take(values, index, axis).astype(np.float32) for index in (below, np.minimum(below + 1, last)))
    return np.asarray(lower + (upper - lower) * weights)
