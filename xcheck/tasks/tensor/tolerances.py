"""The default tolerance of an output, which follows the size of the reference's values."""

import math
from typing import NamedTuple

import numpy as np

from xcheck.records.tensors import Array, TensorSpec
from xcheck.tasks.judge import Frames, position_blocks, sample_of

DEFAULT_ATOL, DEFAULT_RTOL = 1e-5, 1e-3  # for values that are about 1 in size
_MOST_VALUES = 2**10  # of one frame
_FEWEST_FRAMES = 8  # to show how they vary
_FEWEST_WHOLE_VALUES = 64  # to show that floats hold integers
_LARGEST_EXACT_INTEGER = 2**22
_TENTH_PERCENTILE = 0.126  # of the size of normal values, in standard deviations
_SHARE_OF_VARIATION = 0.1  # the most that the tolerance may be of what tells frames apart
_MOST_TIGHTENING = 0.01  # beyond which float32's own rounding would fail


class Tolerance(NamedTuple):
    """An element may differ by `absolute + relative * |A|`."""

    absolute: float
    relative: float


def default_tolerance(a: Frames, spec_a: TensorSpec, b: Frames, spec_b: TensorSpec) -> Tolerance:
    if _is_unscaled_integer(spec_a):
        return Tolerance(0.0, 0.0)
    frames = _sample(a, spec_a)
    values = _finite(frames)
    if _are_whole(values) and _are_whole(_finite(_sample(b, spec_b))):
        return Tolerance(DEFAULT_ATOL, 0.0)  # ids or counts that were stored as floats
    tightening = _tightening(frames)
    absolute = _absolute(a, spec_a, np.abs(values))
    return Tolerance(_power_of_ten(absolute * tightening), _power_of_ten(DEFAULT_RTOL * tightening))


def _absolute(side: Frames, spec: TensorSpec, sizes: Array) -> float:
    """Looser only if nearly all values are large, and tighter only if all are tiny: a mask's constant is neither."""
    distinct = np.unique(sizes[sizes > 0])
    if len(distinct) >= _FEWEST_WHOLE_VALUES and (size := distinct[len(distinct) // 10] / _TENTH_PERCENTILE) > 1:
        return DEFAULT_ATOL * float(size)
    peak = float(sizes.max(initial=0))
    for positions in position_blocks(side):
        if DEFAULT_RTOL * peak >= DEFAULT_ATOL:
            break
        real = _finite([spec.dequantize(frame) for frame in side.output(spec.name, positions)])
        peak = max(peak, float(np.abs(real).max(initial=0)))
    return min(DEFAULT_ATOL, DEFAULT_RTOL * peak) or DEFAULT_ATOL


@np.errstate(all="ignore")
def _tightening(frames: list[Array]) -> float:
    """Below 1 where values vary little around a large offset, of which a relative tolerance would cover too much."""
    if len(frames) < _FEWEST_FRAMES or len({frame.shape for frame in frames}) > 1:
        return 1.0
    variation = np.std(frames, axis=0) / np.abs(np.mean(frames, axis=0))
    variation = variation[(variation > 0) & (np.ptp(frames, axis=0) > 0)]
    if not len(variation):
        return 1.0
    return min(1.0, max(_MOST_TIGHTENING, _SHARE_OF_VARIATION * float(np.median(variation)) / DEFAULT_RTOL))


def _sample(side: Frames, spec: TensorSpec) -> list[Array]:
    frames = [frame.ravel() for frame in side.output(spec.name, sample_of(side, len(side)))]
    # An odd step does not fall in with the channels, whose number is mostly even.
    return [spec.dequantize(frame[:: len(frame) // _MOST_VALUES | 1]) for frame in frames]


def _finite(frames: list[Array]) -> Array:
    values = np.concatenate([frame.ravel() for frame in frames])
    return np.asarray(values[np.isfinite(values)])


def _is_unscaled_integer(spec: TensorSpec) -> bool:
    return spec.scale is None and np.dtype(spec.dtype).kind in "biu"


def _are_whole(values: Array) -> bool:
    if len(values) < _FEWEST_WHOLE_VALUES or np.abs(values).max() > _LARGEST_EXACT_INTEGER:
        return False
    return bool((values == np.rint(values)).all())


def _power_of_ten(value: float) -> float:
    """Round figures, which stay the same from one data set to the next."""
    return float(f"1e{round(math.log10(value))}")
