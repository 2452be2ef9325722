"""How finely values are held, and how much of a difference that explains by itself."""

from xcheck.records.tensors import TensorSpec

# A network's rounding errors add up to some tens of float32's last place. Float64 outputs are mostly float32 results
# that a postprocessing step widened. Float16 results are mostly computed wider, and rounded once.
_RELATIVE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-5}


def relative_precision(spec: TensorSpec) -> float:
    """As a share of the values' size; 0 for integers, whose precision is their step."""
    return _RELATIVE.get(spec.dtype, 0.0)
