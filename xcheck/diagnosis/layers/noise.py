"""How much rounding that cannot be observed would move a span's output, found by adding such rounding to A's ops."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from xcheck.diagnosis.layers.errors import by_channel, difference
from xcheck.diagnosis.layers.executor import Disturbance, Executor
from xcheck.diagnosis.layers.sides import Span
from xcheck.diagnosis.layers.weights import BIAS, WEIGHTS, Constant
from xcheck.graphs import Op
from xcheck.records.tensors import Array, Tensors

_DRAWS = 8  # a weight's rounding is the same at every pixel, so one draw says little
_INT8_LEVELS = 127
UNIFORM = 12**-0.5  # the root mean square of rounding, in steps

# The distance between neighboring values of a tensor, for each element or for all.
Spacing = Callable[[Array], Array | float]


def relative(epsilon: float) -> Spacing:
    return lambda values: np.abs(values) * epsilon


def fixed(step: Array | float) -> Spacing:
    return lambda _values: step


def eight_bits(values: Array) -> float:
    """Symmetric, which is the coarser way."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) / _INT8_LEVELS


def eight_bits_by_channel(axis: int) -> Spacing:
    def spacing(values: Array) -> Array:
        others = tuple(other for other in range(values.ndim) if other != axis % values.ndim)
        return np.asarray(np.abs(values).max(axis=others, keepdims=True) / _INT8_LEVELS)

    return spacing


def snapped(values: Array, spacing: Spacing) -> Array:
    step = np.maximum(spacing(values), np.finfo(np.float32).tiny)
    return np.asarray(np.rint(values / step) * step, np.float32)


def weight_spacings(constants: Collection[Constant], *, by_channels: bool) -> dict[str, Spacing]:
    """Those of 8-bit quantization. Biases get 32 bits, and dense layers often one scale."""
    spacings: dict[str, Spacing] = {}
    for constant in constants:
        if constant.role == WEIGHTS and constant.op.kind == "conv" and by_channels:
            spacings[constant.name] = eight_bits_by_channel(-1 if "DEPTHWISE" in constant.op.type else 0)
        elif constant.role != BIAS and constant.op.kind in ("conv", "matmul", "add", "sub", "mul"):
            spacings[constant.name] = eight_bits
    return spacings


@dataclass(frozen=True)
class Shaker:
    """One span of A with its inputs, and `output` as it computes it from them undisturbed."""

    executor: Executor
    span: Span
    inputs: Tensors
    constants: Tensors
    target: str
    output: Array
    channel_axis: int

    def response(self, spacings: Mapping[str, Spacing]) -> Array:
        """By channel, the root mean square change of the output when these tensors are rounded so."""
        if not spacings:
            return np.zeros(self.output.shape[self.channel_axis])
        order = np.arange(max(_DRAWS, len(self.output))) % len(self.output)
        inputs = {name: values[order] for name, values in self.inputs.items()}
        shaken = self.executor.run(self.span.ops, inputs, self.constants, _rounding(spacings))[self.target]
        change = difference(shaken, self.output[order])
        return by_channel(np.where(np.isfinite(change), change, 0), self.channel_axis)


def _rounding(spacings: Mapping[str, Spacing]) -> Disturbance:
    random = np.random.default_rng(0)

    def disturb(_op: Op, name: str, values: Array) -> Array:
        if name not in spacings or values.dtype.kind != "f":
            return values
        with np.errstate(invalid="ignore"):
            shift = spacings[name](values) * (random.random(values.shape, np.float32) - 0.5)
        return np.asarray(values + np.where(np.isfinite(shift), shift, 0), np.float32)

    return disturb
