"""Writes the trained network as TFLite, in float and in full-integer int8, straight from the schema."""

from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from demo_model.network import INPUT, LAYERS, OUTPUT, Floats, Layer, Tensors, forward

SCHEMA_VERSION = 3
TENSOR_TYPES = {"float32": schema.TensorType.FLOAT32, "int8": schema.TensorType.INT8, "int32": schema.TensorType.INT32}


class _Op(NamedTuple):
    code: int
    options_type: int
    int8_version: int


OPS = {
    "conv": _Op(schema.BuiltinOperator.CONV_2D, schema.BuiltinOptions.Conv2DOptions, 3),
    "add": _Op(schema.BuiltinOperator.ADD, schema.BuiltinOptions.AddOptions, 2),
    "pool": _Op(schema.BuiltinOperator.MEAN, schema.BuiltinOptions.ReducerOptions, 2),
    "dense": _Op(schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOptions.FullyConnectedOptions, 4),
    "softmax": _Op(schema.BuiltinOperator.SOFTMAX, schema.BuiltinOptions.SoftmaxOptions, 2),
}


def write(path: Path, parameters: Tensors, calibration_images: Floats, *, int8: bool) -> None:
    """Write the model. The images give the tensors' shapes and, for int8, their ranges."""
    graph = _Graph(int8)
    for name, values in forward(parameters, calibration_images).items():
        graph.add_activation(name, values)
    for layer in LAYERS:
        graph.add_layer(layer, parameters)
    builder = flatbuffers.Builder()
    builder.Finish(graph.model().Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


class _Graph:
    def __init__(self, int8: bool) -> None:
        self._int8 = int8
        self._tensors: dict[str, schema.TensorT] = {}
        self._operators: list[schema.OperatorT] = []
        # By convention buffer 0 is empty, and every activation points at it.
        self._buffers = [schema.BufferT()]

    def add_activation(self, name: str, values: Floats) -> None:
        self._tensors[name] = schema.TensorT(
            name=name,
            shape=[1, *values.shape[1:]],
            shapeSignature=[-1, *values.shape[1:]],
            hasRank=True,
            type=TENSOR_TYPES["int8" if self._int8 else "float32"],
            quantization=_activation_quantization(name, values) if self._int8 else None,
        )

    def add_layer(self, layer: Layer, parameters: Tensors) -> None:
        inputs = [self._index(name) for name in layer.inputs]
        if layer.kind == "pool":
            inputs.append(self._add_constant(f"{layer.name}_axes", np.array([1, 2], np.int32)))
        elif layer.weights in parameters:
            inputs += self._add_parameters(layer, parameters[layer.weights], parameters[layer.bias])
        self._operators.append(
            schema.OperatorT(
                opcodeIndex=list(OPS).index(layer.kind),
                inputs=inputs,
                outputs=[self._index(layer.name)],
                builtinOptionsType=OPS[layer.kind].options_type,
                builtinOptions=_options(layer),
            )
        )

    def model(self) -> schema.ModelT:
        first, last = self._index(INPUT), self._index(OUTPUT)
        codes = [
            schema.OperatorCodeT(
                builtinCode=op.code, deprecatedBuiltinCode=op.code, version=op.int8_version if self._int8 else 1
            )
            for op in OPS.values()
        ]
        subgraph = schema.SubGraphT(
            name="main", tensors=list(self._tensors.values()), operators=self._operators, inputs=[first], outputs=[last]
        )
        signature = schema.SignatureDefT(
            signatureKey="serving_default",
            inputs=[schema.TensorMapT(name=INPUT, tensorIndex=first)],
            outputs=[schema.TensorMapT(name=OUTPUT, tensorIndex=last)],
        )
        return schema.ModelT(
            version=SCHEMA_VERSION,
            description="xcheck demo model",
            operatorCodes=codes,
            subgraphs=[subgraph],
            buffers=self._buffers,
            signatureDefs=[signature],
        )

    def _add_parameters(self, layer: Layer, weights: Floats, bias: Floats) -> list[int]:
        if not self._int8:
            return [self._add_constant(layer.weights, weights), self._add_constant(layer.bias, bias)]
        rows = weights.reshape(layer.channels, -1)
        weight_scales = np.abs(rows).max(axis=1) / 127
        bias_scales = weight_scales * self._tensors[layer.inputs[0]].quantization.scale[0]
        weight_steps = np.round(rows / weight_scales[:, None]).astype(np.int8).reshape(weights.shape)
        return [
            self._add_constant(layer.weights, weight_steps, weight_scales),
            self._add_constant(layer.bias, np.round(bias / bias_scales).astype(np.int32), bias_scales),
        ]

    def _add_constant(self, name: str, values: NDArray[Any], channel_scales: Floats | None = None) -> int:
        tensor = schema.TensorT(
            name=name, shape=list(values.shape), type=TENSOR_TYPES[values.dtype.name], buffer=len(self._buffers)
        )
        if channel_scales is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=channel_scales.tolist(), zeroPoint=[0] * len(channel_scales)
            )
        self._buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        self._tensors[name] = tensor
        return self._index(name)

    def _index(self, name: str) -> int:
        return list(self._tensors).index(name)


def _activation_quantization(name: str, values: Floats) -> schema.QuantizationParametersT:
    if name == OUTPUT:
        # The int8 softmax kernels accept no other.
        return schema.QuantizationParametersT(scale=[1 / 256], zeroPoint=[-128])
    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    scale = (high - low) / 255
    return schema.QuantizationParametersT(scale=[scale], zeroPoint=[round(-128 - low / scale)])


def _options(layer: Layer) -> object:
    activation = schema.ActivationFunctionType.RELU if layer.relu else schema.ActivationFunctionType.NONE
    match layer.kind:
        case "conv":
            return schema.Conv2DOptionsT(
                padding=schema.Padding.SAME,
                strideH=layer.stride,
                strideW=layer.stride,
                fusedActivationFunction=activation,
            )
        case "add":
            return schema.AddOptionsT(fusedActivationFunction=activation)
        case "pool":
            return schema.ReducerOptionsT(keepDims=False)
        case "dense":
            return schema.FullyConnectedOptionsT(fusedActivationFunction=activation)
        case "softmax":
            return schema.SoftmaxOptionsT(beta=1.0)
