"""The inputs, outputs and state of a .tflite, read from its flatbuffer, for runtimes that do not tell."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
_LONGEST_VECTOR = 2**16  # of names, shapes and ports; a longer one is damage


class _Table:
    """A flatbuffer table. Reading past the end of the file raises struct.error."""

    def __init__(self, content: mmap.mmap, reference: int) -> None:
        self._content = content
        self._start = self._follow(reference)

    def byte(self, field: int) -> int:
        place = self._place(field)
        return int(self._read("b", place)[0]) if place else 0

    def integer(self, field: int) -> int:
        place = self._place(field)
        return int(self._read("i", place)[0]) if place else 0

    def vector(self, field: int, code: str) -> tuple[Any, ...]:
        start, length = self._extent(field)
        if length > _LONGEST_VECTOR:
            raise struct.error("a vector is too long")
        return self._read(f"{length}{code}", start)

    def table(self, field: int) -> _Table | None:
        place = self._place(field)
        return _Table(self._content, place) if place else None

    def element(self, field: int, index: int) -> _Table:
        start, length = self._extent(field)
        if not 0 <= index < length:
            raise struct.error("an index is out of range")
        return _Table(self._content, start + 4 * index)

    def elements(self, field: int) -> Iterator[_Table]:
        return (self.element(field, index) for index in range(self._extent(field)[1]))

    def _extent(self, field: int) -> tuple[int, int]:
        place = self._place(field)
        if not place:
            return 0, 0
        start = self._follow(place)
        return start + 4, self._read("I", start)[0]

    def _place(self, field: int) -> int:
        """Where a field's value lies, or 0 if it is absent."""
        vtable, slot = self._start - self._read("i", self._start)[0], 4 + 2 * field
        offset = self._read("H", vtable + slot)[0] if slot < self._read("H", vtable)[0] else 0
        return int(offset and self._start + offset)

    def _follow(self, place: int) -> int:
        return int(place + self._read("I", place)[0])

    def _read(self, code: str, place: int) -> tuple[Any, ...]:
        if place < 0:
            raise struct.error("an offset is out of range")
        return struct.unpack_from(f"<{code}", self._content, place)


def read_ports(model: Path) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The main graph's inputs and outputs, named as the `litert` runtime names them."""
    with _root(model) as root:
        graph = root.element(_MODEL_SUBGRAPHS, 0)
        return _specs(graph, _GRAPH_INPUTS, "input"), _specs(graph, _GRAPH_OUTPUTS, "output")


def has_resource_variables(model: Path) -> bool:
    with _root(model) as root:
        return any(code.integer(_BUILTIN_CODE) == _ASSIGN_VARIABLE for code in root.elements(_MODEL_OP_CODES))


def has_variable_tensors(model: Path) -> bool:
    with _root(model) as root:
        tensors = (tensor for graph in root.elements(_MODEL_SUBGRAPHS) for tensor in graph.elements(_GRAPH_TENSORS))
        return any(tensor.byte(_TENSOR_IS_VARIABLE) for tensor in tensors)


@contextmanager
def _root(model: Path) -> Iterator[_Table]:
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content[4:8] != b"TFL3":
                raise ValueError("it lacks the mark TFL3")
            yield _Table(content, 0)
    except (struct.error, ValueError) as error:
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


def _specs(graph: _Table, field: int, role: str) -> tuple[TensorSpec, ...]:
    tensors = [graph.element(_GRAPH_TENSORS, index) for index in graph.vector(field, "i")]
    names = [bytes(tensor.vector(_TENSOR_NAME, "B")).decode(errors="replace") for tensor in tensors]
    return tuple(_spec(name, tensor) for name, tensor in zip(distinct_names(names, role), tensors))


def _spec(name: str, tensor: _Table) -> TensorSpec:
    shape = tensor.vector(_TENSOR_SIGNATURE, "i") or tensor.vector(_TENSOR_SHAPE, "i")
    quantization = tensor.table(_TENSOR_QUANTIZATION)
    scales = quantization.vector(_SCALES, "f") if quantization else ()
    zero_points = quantization.vector(_ZERO_POINTS, "q") if quantization else ()
    return port_spec(name, _DTYPES.get(tensor.byte(_TENSOR_TYPE), ""), shape, scales, zero_points)
