"""Resizing without antialiasing, as OpenCV, TensorFlow and most device code do it, and Pillow does not."""

import numpy as np

from xcheck.records.tensors import Array

METHODS = {
    "plain-bilinear": "no antialiasing, as in OpenCV",
    "plain-nearest": "the top left pixel, as in OpenCV",
    "corner-bilinear": "no half-pixel centers, as in TensorFlow 1",
    "aligned-bilinear": "align_corners",
}


def resampled(values: Array, plane: tuple[int, int], size: tuple[int, int], method: str) -> Array:
    """`size` is height and width, as `plane` names their axes."""
    for axis, new in zip(plane, size):
        old, index = values.shape[axis], np.arange(new)
        places = {
            "plain-bilinear": (index + 0.5) * old / new - 0.5,
            "plain-nearest": index * old // new,
            "corner-bilinear": index * old / new,
            "aligned-bilinear": index * (old - 1) / max(new - 1, 1),
        }[method]
        values = _interpolated(values, axis, places)
    return values


def zoomed(values: Array, plane: tuple[int, int], share: float) -> Array:
    """The central share of each side, enlarged to the whole."""
    for axis in plane:
        middle = (values.shape[axis] - 1) / 2
        values = _interpolated(values, axis, middle + (np.arange(values.shape[axis]) - middle) * share)
    return values


def _interpolated(values: Array, axis: int, places: Array) -> Array:
    last = values.shape[axis] - 1
    places = np.clip(places, 0, last)
    below = places.astype(int)
    weights = (places - below).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))
    lower, upper = (np.take(values, index, axis).astype(np.float32) for index in (below, np.minimum(below + 1, last)))
    return np.asarray(lower + (upper - lower) * weights)
