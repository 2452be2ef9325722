"""TFLite models. Tensors that share a name, or have none, are told apart as `name#index`."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from xcheck.graphs.graph import Graph, Op, Quantization, Tensor
from xcheck.graphs.kinds import kind_of
from xcheck.records.tensors import TIES_AWAY, Array, Tensors


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


_OP_TYPES = _names(schema.BuiltinOperator)
_ACTIVATIONS = _names(schema.ActivationFunctionType)
_DTYPES = {code: name.lower() for code, name in _names(schema.TensorType).items()}
_TYPE_CODES = {name: code for code, name in _DTYPES.items()}
_IDENTIFIER = b"TFL3"


class TfliteGraph(Graph):
    format = "tflite"
    channels_last = True
    isolates_in_float = True

    def __init__(self, path: Path) -> None:
        self._model = _unpack(path.read_bytes())
        self._main = self._model.subgraphs[0]
        given = [(tensor.name or b"").decode(errors="replace") for tensor in self._main.tensors]
        counts = Counter(given)
        self._names = [name if name and counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(given)]
        self._indices = {name: index for index, name in enumerate(self._names)}
        for tensor, name in zip(self._main.tensors, self._names):
            tensor.name = name.encode()
        ops = [self._op(index, operator) for index, operator in enumerate(self._main.operators or ())]
        tensors = map(self._tensor, self._main.tensors, self._names)
        super().__init__(path, ops, tensors, self._named(self._main.inputs), self._named(self._main.outputs))

    def stored_values(self, name: str) -> Array:
        tensor = self._main.tensors[self._indices[name]]
        data, shape = np.asarray(self._model.buffers[tensor.buffer].data), _listed(tensor.shape)
        if _DTYPES[tensor.type] == "int4":  # two to a byte, the low half first
            halves = np.stack([data << 4, data], axis=-1).view(np.int8) >> 4
            return halves.ravel()[: int(np.prod(shape))].reshape(shape)
        return np.frombuffer(data.tobytes(), _DTYPES[tensor.type]).reshape(shape)

    def expose(self, names: Sequence[str], path: Path) -> list[str]:
        outputs = [*self.outputs, *(name for name in dict.fromkeys(names) if name not in self.outputs)]
        main = copy.copy(self._main)
        main.outputs = [self._indices[name] for name in outputs]
        self._save(main, self._model.buffers, self._model.operatorCodes, path)
        return outputs

    def cut(self, inputs: Tensors, outputs: Tensors, path: Path) -> None:
        self._write(self.span(inputs, outputs), inputs, list(outputs), path, in_float=False)

    def isolate(self, op: Op, inputs: Tensors, path: Path) -> None:
        self._write([op], inputs, op.outputs, path, in_float=True)

    def _write(self, ops: Sequence[Op], inputs: Tensors, outputs: Sequence[str], path: Path, *, in_float: bool) -> None:
        # Other subgraphs, such as a loop's body, refer to buffers and op codes by their present numbers.
        has_bodies = len(self._model.subgraphs) > 1
        buffers = list(self._model.buffers) if has_bodies else [schema.BufferT()]
        codes = list(self._model.operatorCodes) if has_bodies else []
        operators = [copy.copy(self._main.operators[op.index]) for op in ops]
        used = [index for op in operators for index in _listed(op.inputs, op.outputs, op.intermediates) if index >= 0]
        kept = dict.fromkeys([*(self._indices[name] for name in inputs), *used])
        places = {-1: -1} | {index: place for place, index in enumerate(kept)}
        for operator in operators:
            for role in ("inputs", "outputs", "intermediates"):
                setattr(operator, role, [places[index] for index in _listed(getattr(operator, role))])
            codes.append(self._model.operatorCodes[operator.opcodeIndex])
            operator.opcodeIndex = len(codes) - 1
        main = schema.SubGraphT()
        main.operators = operators
        main.tensors = [self._copied(index, inputs, buffers, in_float) for index in kept]
        main.inputs = [places[self._indices[name]] for name in inputs]
        main.outputs = [places[self._indices[name]] for name in outputs]
        self._save(main, buffers, codes, path)

    def _copied(self, index: int, inputs: Tensors, buffers: list[Any], in_float: bool) -> Any:
        tensor, known = copy.copy(self._main.tensors[index]), self.tensors[self._names[index]]
        if known.name in inputs:
            values = inputs[known.name]
            tensor.shape, tensor.shapeSignature, tensor.type = list(values.shape), None, _TYPE_CODES[values.dtype.name]
        if known.stored and known.name not in inputs:
            buffers.append(self._model.buffers[tensor.buffer])
            tensor.buffer = len(buffers) - 1
            return tensor
        tensor.buffer = 0
        if in_float and (known.quantization or known.dtype == "float16"):
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
        return tensor

    def _save(self, main: Any, buffers: list[Any], codes: list[Any], path: Path) -> None:
        model = schema.ModelT()
        model.version, model.operatorCodes, model.buffers = self._model.version, codes, buffers
        model.subgraphs = [main, *self._model.subgraphs[1:]]
        builder = flatbuffers.Builder(1024)
        builder.Finish(model.Pack(builder), file_identifier=_IDENTIFIER)
        path.write_bytes(builder.Output())

    def _named(self, indices: Any) -> tuple[str, ...]:
        return tuple(self._names[index] for index in _listed(indices) if index >= 0)

    def _op(self, index: int, operator: Any) -> Op:
        code = self._model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        op_type = code.customCode.decode(errors="replace") if code.customCode else _OP_TYPES.get(number, f"OP_{number}")
        options = vars(operator.builtinOptions) if operator.builtinOptions else {}
        attributes = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in options.items()}
        fused = attributes.pop("fusedActivationFunction", 0)
        inputs, outputs = self._named(operator.inputs), self._named(operator.outputs)
        name, activation = next(iter(outputs), op_type), _ACTIVATIONS.get(fused) if fused else None
        return Op(index, name, op_type, kind_of(op_type), inputs, outputs, attributes, activation)

    def _tensor(self, tensor: Any, name: str) -> Tensor:
        dtype, given, quantization = _DTYPES.get(tensor.type, "object"), tensor.quantization, None
        if given and _listed(given.scale) and "int" in dtype and np.any(given.scale):
            zero_point = np.array(_listed(given.zeroPoint) or [0])
            quantization = Quantization(dtype, np.array(given.scale), zero_point, given.quantizedDimension, TIES_AWAY)
        sizes = _listed(tensor.shapeSignature) or _listed(tensor.shape)
        data = self._model.buffers[tensor.buffer].data
        stored = data is not None and len(data) > 0
        return Tensor(name, dtype, tuple(size if size >= 0 else None for size in sizes), quantization, stored)


def _listed(*vectors: Iterable[Any] | None) -> list[Any]:
    """Flatbuffers give a vector as an array, or as None where it is absent."""
    return [item for vector in vectors if vector is not None for item in np.asarray(vector).tolist()]


def _unpack(content: bytes) -> Any:
    if content[4:8] != _IDENTIFIER:
        raise ValueError("it lacks the TFL3 mark")
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    for buffer in model.buffers:
        if buffer.offset > 1:  # its bytes follow the flatbuffer
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model
