"""The ways in which converters store weights: to recognize them in a model, and to try them where they are hidden."""

import functools
from collections.abc import Callable, Iterator, Sequence

import ml_dtypes
import numpy as np

from xcheck.features.layers.rounding import flushed
from xcheck.features.layers.weights import WEIGHTS, Constant, batchnorm_gain
from xcheck.numerics.precision import BFLOAT16, FLOAT16, float_epsilon
from xcheck.records.tensors import Array, Tensors

HALF, HALF_FLUSHED, BRAIN = "float16", "float16 without subnormals", "bfloat16"
PER_CHANNEL, PER_TENSOR = "per channel", "per tensor"
_TINY = np.finfo(np.float32).tiny


def format_of(port: Constant, own: Constant) -> str:
    """How B's model holds its weights for those of A. Empty where they are as fine as A's."""
    if port.grid:
        return f"{port.grid.dtype} {PER_CHANNEL if port.grid.scale.size > 1 else PER_TENSOR}"
    epsilon = float_epsilon(port.values)
    if own.grid or epsilon <= float_epsilon(own.values):
        return ""
    kept = np.count_nonzero(port.values)
    is_flushed = kept < np.count_nonzero(_half(own.values)) and kept == np.count_nonzero(flushed(port.values))
    return {BFLOAT16: BRAIN, FLOAT16: HALF_FLUSHED if is_flushed else HALF}[epsilon]


def usual_formats(constants: Sequence[Constant], *, is_quantized: bool) -> Iterator[tuple[str, Tensors]]:
    """A's constants as each format would leave them, the finest first. `is_quantized` is said of B's activations."""
    floats = [constant for constant in constants if not constant.is_quantized and constant.op.kind != "batchnorm"]
    weights = [constant for constant in floats if constant.role == WEIGHTS]
    if not weights:
        return
    if not is_quantized:
        for name, rounding in _FLOAT_FORMATS:
            for chosen in (weights, floats) if len(floats) > len(weights) else (weights,):
                yield name, {constant.name: _stored(constant, constants, rounding) for constant in chosen}
    for scope in (PER_CHANNEL, PER_TENSOR):
        for grid in (_symmetric, _asymmetric):
            roundings = (functools.partial(grid, axes=_shared_axes(constant, scope)) for constant in weights)
            yield f"int8 {scope}", {c.name: _stored(c, constants, rounding) for c, rounding in zip(weights, roundings)}


def output_axis(constant: Constant) -> int:
    """The axis of weights along which the output's channels lie."""
    op = constant.op
    if op.type in ("ConvTranspose", "Gemm"):
        return 0 if op.attributes.get("transB") else 1
    return -1 if "DEPTHWISE" in op.type or "matmul" in op.type.lower() else 0


def _stored(constant: Constant, constants: Sequence[Constant], rounding: Callable[[Array], Array]) -> Array:
    """Converters round weights after they have folded a batch normalization into them."""
    gain = batchnorm_gain(constant, constants) if constant.role == WEIGHTS else None
    return np.asarray(rounding(constant.values) if gain is None else rounding(constant.values * gain) / gain, "f")


def _shared_axes(constant: Constant, scope: str) -> tuple[int, ...]:
    rank = constant.values.ndim
    return tuple(axis for axis in range(rank) if scope == PER_TENSOR or axis != output_axis(constant) % rank)


def _symmetric(values: Array, axes: tuple[int, ...]) -> Array:
    step = np.maximum(np.abs(values).max(axis=axes, keepdims=True) / 127, _TINY)
    return np.asarray(np.rint(values / step) * step)


def _asymmetric(values: Array, axes: tuple[int, ...]) -> Array:
    low, high = values.min(axis=axes, keepdims=True, initial=0), values.max(axis=axes, keepdims=True, initial=0)
    step = np.maximum((high - low) / 255, _TINY)
    lowest = np.rint(low / step)
    return np.asarray(np.clip(np.rint(values / step), lowest, lowest + 255) * step)


def _half(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)


def _truncated_half(values: Array) -> Array:
    """As a conversion by shifting bits does it."""
    return flushed((np.asarray(values, np.float32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32))


_FLOAT_FORMATS: tuple[tuple[str, Callable[[Array], Array]], ...] = (
    (HALF, _half),
    (HALF_FLUSHED, lambda values: _half(flushed(values))),
    (HALF_FLUSHED, _truncated_half),
    (BRAIN, lambda values: values.astype(ml_dtypes.bfloat16).astype(np.float32)),
)
