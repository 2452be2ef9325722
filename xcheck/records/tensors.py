"""What a tensor is: its name, type, shape and quantization."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Union

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
# One tensor over several frames: stacked on the first axis, or a list where the shape varies by frame.
Stack = Union[Array, Sequence[Array]]
DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "int8", "uint8"),
    *("int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"),
)

# Where a value half way between two steps goes: as in ONNX, as in TFLite, and as in the inputs of format 1's runs,
# which rounded to even after adding the zero point.
TIES_TO_EVEN, TIES_AWAY, TIES_TO_EVEN_SUM = "even", "away", "even-sum"


@dataclass(frozen=True)
class TensorSpec:
    """A runtime's specs include the batch axis; an experiment's outputs are per frame. None marks a free axis."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    scale: float | None = None
    zero_point: int = 0
    # How far values may be from the truth because they were printed as text: absolute, and as a share of the value.
    print_error: float = 0.0
    relative_print_error: float = 0.0
    ties: str = field(default=TIES_TO_EVEN, compare=False)  # how its runtime rounds when it quantizes

    def dequantize(self, values: Array, dtype: DTypeLike = np.float64) -> Array:
        """The real values."""
        if self.scale is None:
            return np.asarray(values, dtype=dtype)
        return dequantized(values, self.scale, self.zero_point, dtype)

    def quantize(self, real: Array) -> Array:
        """Real values in this tensor's dtype, rounded and saturated where that is an integer type."""
        dtype = np.dtype(self.dtype)
        if dtype.kind not in "iu":
            return np.asarray(real, dtype=dtype)
        steps = np.rint(real) if self.scale is None else whole_steps(real, self.scale, self.zero_point, self.ties)
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(steps, limits.min, limits.max), dtype=dtype)

    def real_range(self) -> tuple[float, float] | None:
        """The lowest and highest real value that an integer tensor can hold."""
        if np.dtype(self.dtype).kind not in "iu":
            return None
        limits = np.iinfo(self.dtype)
        low, high = self.dequantize(np.array([limits.min, limits.max]))
        return float(low), float(high)

    def __str__(self) -> str:
        quantization = "" if self.scale is None else f" (scale {self.scale:.6g}, zero point {self.zero_point})"
        return f"{self.dtype} {format_shape(self.shape)}{quantization}"


def reencoded(values: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """The same real values in another type and quantization. The very same array where those are equal."""
    if (source.dtype, source.scale, source.zero_point) == (target.dtype, target.scale, target.zero_point):
        return values
    return target.quantize(source.dequantize(values))


def dequantized(values: Array, scale: float | Array, zero_point: int | Array, dtype: DTypeLike) -> Array:
    """Widens first: in int8, 127 - (-128) is -1."""
    return np.asarray((np.asarray(values, dtype=dtype) - zero_point) * scale, dtype=dtype)


def whole_steps(real: Array, scale: float | Array, zero_point: int | Array, ties: str) -> Array:
    """Quantized values, as floats and before they saturate."""
    steps = real / scale
    if ties == TIES_TO_EVEN_SUM:
        return np.asarray(np.rint(steps + zero_point))
    if ties == TIES_AWAY:  # in float32, the sum of 0.49999997 and 0.5 is 1
        return np.asarray(np.trunc(np.add(steps, np.copysign(0.5, steps), dtype=np.float64)) + zero_point)
    return np.asarray(np.rint(steps) + zero_point)


def format_shape(shape: Sequence[int | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in zip(shape, wanted))


def vector_width(shape: Sequence[int | None]) -> int | None:
    """The length of a tensor that has at most one axis longer than 1, else None."""
    long_axes = [size for size in shape if size != 1]
    if not long_axes:
        return 1
    return (long_axes[0] or None) if len(long_axes) == 1 else None


def stack(frames: Sequence[Array]) -> Stack:
    """One array where the frames have one shape, else the list."""
    return np.stack(frames) if len({frame.shape for frame in frames}) == 1 else list(frames)


def join_stacks(parts: Sequence[Stack]) -> Stack:
    """The frames of all parts, in order."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    return stack([np.asarray(frame) for part in parts for frame in part])


def largest_frame_bytes(frames: Stack) -> int:
    return int(frames[0].nbytes) if isinstance(frames, np.ndarray) else max(frame.nbytes for frame in frames)


def plain_name(name: str) -> str:
    """What is left of a tensor's name whichever runtime or file system it has been through."""
    return re.sub(r"[\W_]+", "", name.removesuffix(":0")).lower()
