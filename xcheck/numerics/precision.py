"""How finely values are held, and how much of a difference that explains by itself."""

from typing import NamedTuple

import numpy as np

from xcheck.numerics.values import finite_sample
from xcheck.records.tensors import Array, TensorSpec


class FloatFormat(NamedTuple):
    """Both are shares of a value's size."""

    epsilon: float  # between neighboring values
    explains: float  # of the difference between two sound results


FLOAT32, FLOAT16, BFLOAT16 = 2.0**-23, 2.0**-10, 2.0**-7
# A network's rounding errors add up to some tens of float32's last place. Float64 outputs are mostly float32 results
# that a postprocessing step widened. 16-bit results are mostly computed wider, and rounded once.
FLOAT_FORMATS = {
    "bfloat16": FloatFormat(BFLOAT16, 1.6e-2),
    "float16": FloatFormat(FLOAT16, 2e-3),
    "float32": FloatFormat(FLOAT32, 1e-5),
    "float64": FloatFormat(2.0**-52, 1e-5),
}


def relative_precision(spec: TensorSpec) -> float:
    """As a share of the values' size; 0 for integers, whose precision is their step."""
    return FLOAT_FORMATS[spec.dtype].explains if spec.dtype in FLOAT_FORMATS else 0.0


@np.errstate(over="ignore")
def float_epsilon(values: Array) -> float:
    """That of the narrowest float type which holds every value exactly."""
    sample = finite_sample(values)
    if not (sample.view(np.uint32) & 0xFFFF).any():
        return BFLOAT16 if np.unique(sample).size > 4 else FLOAT32
    return FLOAT16 if np.array_equal(sample.astype(np.float16), sample) else FLOAT32
