"""Tells a difference between the two sides' inputs from a fault in the first layer."""

from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.layers.errors import difference, magnitude, relative_error, rms
from xcheck.diagnosis.layers.pairs import Pair, Pairs
from xcheck.records.layers import InputDifference
from xcheck.records.tensors import Array

_MEAN, _STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)


def mistakes(values: Array) -> Iterator[tuple[str, Array]]:
    """An input as the usual preprocessing mistakes would leave it."""
    for axis in (-1, 2) if values.ndim == 5 else ():
        if values.shape[axis] in (1, 3):
            yield from _image_mistakes(values, axis)
    yield "values 255 times as large", values * 255
    yield "values divided by 255", values / 255
    yield "values in -1..1 instead of 0..1", values * 2 - 1
    yield "values in 0..1 instead of -1..1", (values + 1) / 2
    yield "values in -1..1 instead of 0..255", values / 127.5 - 1
    yield "values in 0..255 instead of -1..1", (values + 1) * 127.5


def _image_mistakes(values: Array, axis: int) -> Iterator[tuple[str, Array]]:
    rows, columns = (2, 3) if axis == -1 else (3, 4)
    if values.shape[axis] == 3:
        yield "its channels reversed (BGR for RGB)", np.flip(values, axis)
        yield "another layout (NCHW for NHWC)", np.moveaxis(values, axis, 1 - axis).reshape(values.shape)
        mean, std = (vector if axis == -1 else vector[:, None, None] for vector in (_MEAN, _STD))
        yield "ImageNet's mean and deviation applied", (values - mean) / std
        yield "ImageNet's mean and deviation left out", values * std + mean
    yield "left and right swapped", np.flip(values, columns)
    yield "top and bottom swapped", np.flip(values, rows)
    if values.shape[rows] == values.shape[columns]:
        yield "rows and columns swapped", np.swapaxes(values, rows, columns)


def input_difference(pairs: Pairs, pair: Pair) -> InputDifference | None:
    """None where B's input is A's but for rounding and a little clipping."""
    own, theirs = pairs.a.values(pair.a), pairs.port_values(pair)
    first, second = pairs.a.precision(pair.a), pairs.b.precision(pair.b)
    rounding = 0.6 * (first.step + second.step) + max(first.epsilon, second.epsilon, 1e-5) * magnitude(own)
    error = relative_error(theirs, own)
    is_clipped = relative_error(second.clip(own), own) > 0.2
    if not is_clipped and rms(difference(first.clip(theirs), second.clip(own))) <= rounding:
        return None
    options = [("values clipped by its quantization range", own), *mistakes(own)]
    left, how = min((relative_error(theirs, second.clip(values)), how) for how, values in options)
    return InputDifference(pair.a.name, pair.b.name, error, how if left < 0.2 * min(error, 1) else None)
