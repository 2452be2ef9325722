"""Plants a fault in one op of an ONNX or TFLite model. None of this uses xcheck's graphs."""

from dataclasses import dataclass

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from onnx import helper, numpy_helper

# Each kind with its subtle and its gross strength; what a strength means is in `changed_weights` and `changed_bias`.
STRENGTHS = {"gain": (0.04, 0.5), "noise": (0.06, 1.0), "channel": (0.3, 1.0), "bias": (0.2, 2.0), "setting": (1, 1)}
_TFLITE_WEIGHTED = {getattr(schema.BuiltinOperator, op) for op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")}
_TFLITE_TYPES = {0: np.float32, 2: np.int32, 3: np.uint8, 9: np.int8}


@dataclass(frozen=True)
class Fault:
    kind: str
    strength: float
    rng: np.random.Generator

    def changed_weights(self, weights, channel_axis=0):
        """`weights` are centered on zero. All of them scaled, noise added to all, or one channel weakened."""
        if self.kind == "gain":
            return weights * (1 - self.strength)
        if self.kind == "noise":
            return weights + self.rng.normal(0, self.strength * weights.std(), weights.shape)
        changed = weights.astype(np.float64)
        by_channel = np.moveaxis(changed, channel_axis, 0)
        by_channel[self.rng.integers(len(by_channel))] *= 1 - self.strength
        return changed

    def changed_bias(self, bias):
        return bias + self.rng.normal(0, self.strength * np.abs(bias).mean(), bias.shape)


def _stored_as(values, dtype):
    if np.dtype(dtype).kind == "f":
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.rint(values), limits.min + (dtype == np.int8), limits.max).astype(dtype)


class OnnxModel:
    suffix = ".onnx"

    def __init__(self, path):
        self.model = onnx.load(path)

    def save(self, path):
        onnx.save(self.model, path)
        return path

    def layers(self):
        return [node for node in self.model.graph.node if node.op_type in ("Conv", "Gemm")]

    def output_of(self, layer):
        return layer.output[0]

    def rename(self, rng):
        graph = self.model.graph
        inner = [name for node in graph.node for name in node.output if name not in [o.name for o in graph.output]]
        names = dict(zip(inner, (f"t{number}" for number in rng.permutation(len(inner)))))
        for node in graph.node:
            node.name = ""
            node.input[:], node.output[:] = ([names.get(n, n) for n in side] for side in (node.input, node.output))
        del graph.value_info[:]
        return self

    def round_weights_to_float16(self):
        for tensor in self.model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                self.edit(tensor.name, lambda values: values.astype(np.float16))
        return self

    def split_batch_norms(self, rng):
        """The same function, with a BatchNormalization after each convolution, as before a converter folds it."""
        for node in [layer for layer in self.layers() if layer.op_type == "Conv"]:
            (channels,) = self._stored(node.input[2]).dims
            scale, variance, offset, mean = rng.uniform([[0.5], [0.5], [-1], [-1]], [[2], [2], [1], [1]], (4, channels))
            gain = scale / np.sqrt(variance + 1e-5)
            self.edit(node.input[1], lambda weights, gain=gain: weights / gain[:, None, None, None])
            self.edit(node.input[2], lambda bias, g=gain, o=offset, m=mean: (bias - o) / g + m)
            output, parameters = node.output[0], {"scale": scale, "offset": offset, "mean": mean, "variance": variance}
            node.output[0] = f"{output}_unnormalized"
            stored = [numpy_helper.from_array(v.astype(np.float32), f"{output}_{k}") for k, v in parameters.items()]
            self.model.graph.initializer.extend(stored)
            norm = helper.make_node("BatchNormalization", [node.output[0], *(t.name for t in stored)], [output])
            self.model.graph.node.insert(list(self.model.graph.node).index(node) + 1, norm)
        return self

    def edit(self, name, change):
        tensor = self._stored(name)
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(_stored_as(change(values), values.dtype), tensor.name))

    def plant(self, layer, fault):
        """False if the fault does not apply to this layer."""
        if fault.kind == "bias":
            self.edit(layer.input[2], fault.changed_bias)
        elif fault.kind != "setting":
            self.edit(layer.input[1], fault.changed_weights)
        else:  # the padding moves to one corner
            pads = next((attribute.ints for attribute in layer.attribute if attribute.name == "pads"), [])
            if not any(pads):
                return False
            pads[:] = [pads[0] + pads[2], pads[1] + pads[3], 0, 0]
        return True

    def _stored(self, name):
        name = next((node.input[0] for node in self.model.graph.node if name in node.output), name)  # dequantized
        return next(tensor for tensor in self.model.graph.initializer if tensor.name == name)


class TfliteModel:
    suffix = ".tflite"

    def __init__(self, path):
        self.model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
        self.graph = self.model.subgraphs[0]

    def save(self, path):
        path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))
        return path

    def layers(self):
        return [operator for operator in self.graph.operators if self._code(operator) in _TFLITE_WEIGHTED]

    def output_of(self, layer):
        return bytes(self.graph.tensors[layer.outputs[0]].name).decode()

    def rename(self, rng):
        for tensor, number in zip(self.graph.tensors, rng.permutation(len(self.graph.tensors))):
            tensor.name = f"t{number}".encode()
        return self

    def edit(self, index, change):
        tensor = self.graph.tensors[index]
        buffer, dtype = self.model.buffers[tensor.buffer], _TFLITE_TYPES[tensor.type]
        zero_point = int(tensor.quantization.zeroPoint[0]) if dtype == np.uint8 else 0
        values = np.frombuffer(bytes(buffer.data), dtype).reshape(tensor.shape).astype(np.float64) - zero_point
        buffer.data = np.frombuffer(_stored_as(change(values) + zero_point, dtype).tobytes(), np.uint8)

    def plant(self, layer, fault):
        """False if the fault does not apply to this layer."""
        is_depthwise = self._code(layer) == schema.BuiltinOperator.DEPTHWISE_CONV_2D
        if fault.kind == "bias":
            self.edit(layer.inputs[2], fault.changed_bias)
        elif fault.kind != "setting":
            self.edit(layer.inputs[1], lambda weights: fault.changed_weights(weights, -1 if is_depthwise else 0))
        else:  # a fused ReLU is lost or gained
            layer.builtinOptions.fusedActivationFunction = int(not layer.builtinOptions.fusedActivationFunction)
        return True

    def _code(self, operator):
        code = self.model.operatorCodes[operator.opcodeIndex]
        return max(code.builtinCode, code.deprecatedBuiltinCode)


def open_model(path):
    return OnnxModel(path) if path.suffix == ".onnx" else TfliteModel(path)
