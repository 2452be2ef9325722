"""How finely a tensor is held, from its declared quantization or from its values alone."""

import math
from dataclasses import dataclass

import numpy as np

from xcheck.graphs import Quantization
from xcheck.records.tensors import Array

FLOAT32, FLOAT16, BFLOAT16 = 2.0**-23, 2.0**-10, 2.0**-7
_FLOAT_NAMES = {FLOAT32: "float32", FLOAT16: "float16", BFLOAT16: "bfloat16"}
_SAMPLE = 50_000


@dataclass(frozen=True)
class Precision:
    """Neighboring values lie `step` apart on a grid, and `epsilon` times their size apart in a float type."""

    step: float = 0.0
    epsilon: float = FLOAT32
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def declared(cls, quantization: Quantization) -> "Precision":
        low, high = quantization.real_range()
        if "float" in quantization.dtype:  # 8-bit floats keep two or three bits
            return cls(0.0, 0.25, low, high)
        return cls(float(quantization.scale.max()), FLOAT32, low, high)

    @property
    def is_quantized(self) -> bool:
        return self.step > 0 and math.isfinite(self.high)

    def shares_step(self, other: "Precision") -> bool:
        return self.step > 0 and math.isclose(self.step, other.step, rel_tol=1e-3)

    def against(self, reference: "Precision") -> str | None:
        """`same`, `better` or `other`. None unless both are grids, and for the one that any ReLU6 gets."""
        if not (self.is_quantized and reference.is_quantized):
            return None
        slack = 0.5 * reference.step
        covers = self.low <= reference.low + slack and self.high >= reference.high - slack
        if covers and self.shares_step(reference):
            return None if self.low == 0 and math.isclose(self.high, 6, rel_tol=0.01) else "same"
        return "better" if covers and self.step < reference.step else "other"

    def clip(self, values: Array) -> Array:
        return np.clip(values, self.low, self.high) if math.isfinite(self.high) else values

    def __str__(self) -> str:
        return f"step {self.step:.3g}" if self.step else _FLOAT_NAMES.get(self.epsilon, f"epsilon {self.epsilon:.2g}")


def float_epsilon(values: Array) -> float:
    """That of the narrowest float type which holds every value exactly."""
    sample = _sample(values)
    if not (sample.view(np.uint32) & 0xFFFF).any():
        return BFLOAT16 if np.unique(sample).size > 4 else FLOAT32
    with np.errstate(over="ignore"):
        return FLOAT16 if np.array_equal(sample.astype(np.float16), sample) else FLOAT32


def observed_grid(values: Array, fewest_levels: int = 5) -> Precision | None:
    """The grid of a tensor that was dequantized before it was saved. Its range is the one seen."""
    levels = np.unique(np.append(_sample(values), 0)).astype(np.float64)  # every grid holds zero
    if levels.size < fewest_levels:
        return None
    gaps, width = np.diff(levels), levels[-1] - levels[0]
    is_dense = levels.size > 1000 and float_epsilon(values) == FLOAT32
    for step in gaps.min() / np.arange(1, 17):  # a small tensor may hold no two neighboring levels
        multiples = gaps / step
        if is_dense:  # 16 bits, where float32 gives the step too roughly to measure long gaps with
            multiples = multiples[multiples < 4.5]
        fits = multiples.size > gaps.size / 2 and np.abs(multiples - np.rint(multiples)).max() < 0.03
        if fits and width / step < (66_000 if is_dense else 256):
            finite = values[np.isfinite(values)]
            return Precision(float(step), FLOAT32, float(finite.min()), float(finite.max()))
    return None


def _sample(values: Array) -> Array:
    flat = np.ravel(values)
    sample = np.ascontiguousarray(flat[:: flat.size // _SAMPLE | 1], dtype=np.float32)
    return sample[np.isfinite(sample)]
