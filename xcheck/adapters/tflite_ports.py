"""The inputs, outputs and state of a .tflite, read from its flatbuffer, for runtimes that do not tell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from xcheck.formats.files import mapped
from xcheck.formats.flatbuffer import FlatTable
from xcheck.records.errors import InputError
from xcheck.records.tensors import TIES_AWAY, TensorSpec

TFLITE_SUFFIXES = (".tflite", ".lite")
_DTYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
    10: "float64",
    12: "uint64",
    15: "uint32",
    16: "uint16",
}
# Field numbers in TFLite's schema.
_MODEL_OP_CODES, _MODEL_SUBGRAPHS = 1, 2
_BUILTIN_CODE = 3
_GRAPH_TENSORS, _GRAPH_INPUTS, _GRAPH_OUTPUTS = 0, 1, 2
_TENSOR_SHAPE, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_QUANTIZATION, _TENSOR_SIGNATURE = 0, 1, 3, 4, 7
_TENSOR_IS_VARIABLE = 5
_SCALES, _ZERO_POINTS = 2, 3
_ASSIGN_VARIABLE = 144  # among its builtin operators


def read_ports(model: Path, *, free_axes: bool = True) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The main graph's inputs and outputs, named as the `litert` runtime names them.

    Without `free_axes`, those have the sizes that the file gives them until they are resized.
    """
    with _root(model) as root:
        graph = root.element(_MODEL_SUBGRAPHS, 0)
        return _specs(graph, _GRAPH_INPUTS, "input", free_axes), _specs(graph, _GRAPH_OUTPUTS, "output", free_axes)


def has_resource_variables(model: Path) -> bool:
    with _root(model) as root:
        return any(code.scalar(_BUILTIN_CODE, "i") == _ASSIGN_VARIABLE for code in root.elements(_MODEL_OP_CODES))


def has_variable_tensors(model: Path) -> bool:
    with _root(model) as root:
        tensors = (tensor for graph in root.elements(_MODEL_SUBGRAPHS) for tensor in graph.elements(_GRAPH_TENSORS))
        return any(tensor.scalar(_TENSOR_IS_VARIABLE, "b") for tensor in tensors)


@contextmanager
def _root(model: Path) -> Iterator[FlatTable]:
    try:
        with mapped(model) as content:
            if content[4:8] != b"TFL3":
                raise ValueError("it lacks the mark TFL3")
            yield FlatTable(content)
    except ValueError as error:
        raise InputError(f"{model} is not a whole TFLite model ({error}). Copy or convert it again.") from None


def distinct_names(names: Sequence[str], role: str) -> list[str]:
    """A tensor whose name is empty or shared is called by its position."""
    return [name if name and names.count(name) == 1 else f"{role}_{place}" for place, name in enumerate(names)]


def port_spec(
    name: str, dtype: str, shape: Sequence[int], scales: Sequence[float], zero_points: Sequence[int]
) -> TensorSpec:
    """From a tensor as TFLite describes it, where -1 marks a free axis."""
    if dtype not in _DTYPES.values() or len(scales) > 1:
        raise InputError(
            f"The model's {name} is not a tensor of real numbers with at most one scale. "
            "Convert the model with a float or per-tensor quantized interface."
        )
    sizes = tuple(None if size < 0 else int(size) for size in shape)
    if len(scales) and scales[0] and "int" in dtype:
        zero_point = int(zero_points[0]) if len(zero_points) else 0
        return TensorSpec(name, dtype, sizes, float(scales[0]), zero_point, ties=TIES_AWAY)
    return TensorSpec(name, dtype, sizes)


def _specs(graph: FlatTable, field: int, role: str, free_axes: bool) -> tuple[TensorSpec, ...]:
    tensors = [graph.element(_GRAPH_TENSORS, index) for index in graph.vector(field, "i")]
    names = [tensor.text(_TENSOR_NAME) for tensor in tensors]
    return tuple(_spec(name, tensor, free_axes) for name, tensor in zip(distinct_names(names, role), tensors))


def _spec(name: str, tensor: FlatTable, free_axes: bool) -> TensorSpec:
    shape = (tensor.vector(_TENSOR_SIGNATURE, "i") if free_axes else ()) or tensor.vector(_TENSOR_SHAPE, "i")
    quantization = tensor.table(_TENSOR_QUANTIZATION)
    scales = quantization.vector(_SCALES, "f") if quantization else ()
    zero_points = quantization.vector(_ZERO_POINTS, "q") if quantization else ()
    return port_spec(name, _DTYPES.get(tensor.scalar(_TENSOR_TYPE, "b"), ""), shape, scales, zero_points)
