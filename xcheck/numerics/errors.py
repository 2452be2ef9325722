"""Sizes of errors. They are taken in float64, where the square of a float32 cannot overflow."""

import numpy as np

from xcheck.records.tensors import Array

TINY = 1e-30


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def magnitude(values: Array) -> float:
    """The root mean square of the finite values; never zero."""
    finite = np.isfinite(values)
    return max(rms(values if finite.all() else values[finite]), TINY)


def difference(values: Array, reference: Array) -> Array:
    """Zero where both hold the same infinity or NaN, and infinite where only one does."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(values - reference)
    if not (finite := np.isfinite(gap)).all():
        same = (values == reference) | (np.isnan(values) & np.isnan(reference))
        gap = np.where(finite, gap, np.where(same, 0, np.inf))
    return gap


def relative_error(values: Array, reference: Array) -> float:
    size = magnitude(reference)
    return rms(difference(values, reference)) / (size if size > TINY else magnitude(values))


def by_channel(values: Array, axis: int) -> Array:
    """The root mean square of each slice along an axis."""
    others = tuple(other for other in range(values.ndim) if other != axis % values.ndim)
    return np.asarray(np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=others)))
