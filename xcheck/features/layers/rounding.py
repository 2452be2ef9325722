"""The test of a layer's signed error. Rounding to nearest has none, and an op that floors has half a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xcheck.features.layers.limits import MODE_SURENESS, MODE_TOLERANCE, REPRODUCED
from xcheck.features.layers.precision import Precision
from xcheck.numerics.errors import difference, rms
from xcheck.numerics.precision import FLOAT16, FLOAT32
from xcheck.records.tensors import Array

SMALLEST_NORMAL = 2.0**-14  # of float16
_MODES: dict[str, Callable[[Array], Array]] = {"floors": np.floor, "truncates": np.trunc, "rounds up": np.ceil}
_TIE = 0.02  # of a step. So near a level, or the middle between two, sound kernels go either way.
_MOST_VALUES = 2**16


@dataclass(frozen=True)
class SignedError:
    mean: float  # in steps, of B's values less the nearest levels to the exact ones
    mode: str | None  # what the op does instead of rounding to nearest


def signed_error(actual: Array, exact: Array, precision: Precision, channel_axis: int) -> SignedError | None:
    """None for float32, and where no value tells one mode from another."""
    if not precision.is_quantized and precision.epsilon <= FLOAT32:
        return None
    places = np.arange(0, exact.size, exact.size // _MOST_VALUES | 1)
    channels = np.unravel_index(places, exact.shape)[channel_axis]
    actual, exact = (np.ravel(values)[places].astype(np.float64) for values in (actual, exact))
    step = precision.step or precision.epsilon * 2.0 ** (np.frexp(exact)[1] - 1)
    levels = exact / step
    errors = actual / step - np.rint(levels)
    is_telling = np.isfinite(errors) & (np.abs(2 * levels - np.rint(2 * levels)) > 2 * _TIE)
    if precision.is_quantized:
        # Noise that meets an end of the range is cut off on one side, which gives it a sign.
        is_telling &= (exact > precision.low) & (exact < precision.high)
        margin = 3 * step * float(errors[is_telling].std()) if is_telling.any() else 0.0
        is_telling &= (exact > precision.low + margin) & (exact < precision.high - margin)
    if not is_telling.any():
        return None
    levels, errors, channels = levels[is_telling], errors[is_telling], channels[is_telling]
    shifts = {name: mode(levels) - np.rint(levels) for name, mode in _MODES.items()}
    mode = min(shifts, key=lambda name: rms(errors - shifts[name]))
    return SignedError(float(errors.mean()), mode if _follows(errors, shifts[mode], levels, channels) else None)


def _follows(errors: Array, shifts: Array, levels: Array, channels: Array) -> bool:
    """Whether the errors have the mean of these shifts: in small values and in large, unlike a wrong gain."""
    direction = np.sign(shifts.sum()) if shifts.min() * shifts.max() == 0 else -np.sign(levels)
    found, predicted = errors * direction, np.abs(shifts)
    if predicted.sum() < MODE_SURENESS**2:
        return False
    for half in np.array_split(np.argsort(np.abs(levels)), 2):
        if abs(found[half].sum() - predicted[half].sum()) > MODE_TOLERANCE * predicted[half].sum():
            return False
    # Rounded weights shift all values of a channel alike, so it is the channels that are independent.
    left = found - predicted * found.sum() / predicted.sum()
    by_channel = np.bincount(channels, left)
    count = len(np.unique(channels))
    variance = max(float(left @ left), float(by_channel @ by_channel) * count / max(count - 1, 1))
    return bool(found.sum() > MODE_SURENESS * math.sqrt(variance))


def flushed(values: Array) -> Array:
    return np.where(np.abs(values) < SMALLEST_NORMAL, np.float32(0), values)


def flushes_subnormals(actual: Array, exact: Array, precision: Precision) -> bool:
    """Whether the op's error is that of values too small for a normal float16 becoming zero."""
    is_narrow = not precision.step and (precision.epsilon == FLOAT16 or not actual.any())
    return is_narrow and rms(difference(actual, flushed(exact))) < REPRODUCED * rms(difference(actual, exact))
