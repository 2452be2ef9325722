"""Small ONNX networks whose ops a test can change, and runs of them."""

import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import xcheck


class Network:
    """`changes` maps an op's name to what differs there: `type`, `inputs`, `attributes`, or `edit` of its constants."""

    def __init__(self, shape, changes=None, prefix=""):
        self.shape, self.changes, self.prefix = shape, changes or {}, prefix
        self.nodes, self.stored = [], []

    def op(self, name, op_type, *inputs, **attributes):
        change = self.changes.get(name, {})
        names = []
        for place, value in enumerate(change.get("inputs", inputs)):
            if isinstance(value, str):
                names.append(value if value == "x" else self.prefix + value)
                continue
            value = np.asarray(change.get("edit", {}).get(place, lambda same: same)(np.asarray(value)))
            names.append(f"{self.prefix}{name}.{place}")
            self.stored.append(
                numpy_helper.from_array(value.astype("f") if value.dtype.kind == "f" else value, names[-1])
            )
        attributes |= change.get("attributes", {})
        self.nodes.append(helper.make_node(change.get("type", op_type), names, [self.prefix + name], **attributes))
        return name

    def conv(self, name, x, inputs, outputs, **attributes):
        constants = random(name, outputs, inputs, 3, 3) / np.sqrt(4.5 * inputs), 0.3 * random(name, outputs)
        return self.op(name, "Conv", x, *constants, pads=[1] * 4, **attributes)

    def dense(self, name, x, inputs, outputs):
        product = self.op(name, "MatMul", x, random(name, inputs, outputs) / np.sqrt(inputs))
        return self.op(f"{name}_bias", "Add", product, 0.3 * random(name, outputs))

    def save(self, path, **options):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [x], [y], self.stored)
        onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), path, **options)
        return Path(path)


def random(name, *shape):
    return np.random.default_rng([zlib.crc32(name.encode()), *shape]).normal(size=shape)


def convnet(changes=None, prefix="", batch=1, after_conv2=lambda net, x: x):
    """Its inner tensors are 8x8x8, so that shapes give away neither layout nor partner."""
    net = Network([batch, 3, 8, 8], changes, prefix)
    stem = net.op("relu1", "Relu", net.conv("conv1", "x", 3, 8))
    left = net.op("clip", "Clip", after_conv2(net, net.conv("conv2", stem, 8, 8)), 0.0, 2.0)
    right = net.op("leaky", "LeakyRelu", net.conv("conv3", stem, 8, 8), alpha=0.1)
    x = net.op("relu4", "Relu", net.conv("conv4", net.op("sum", "Add", left, right), 8, 8))
    x = net.op("pool", "MaxPool", net.conv("conv5", x, 8, 8), kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("flat", "Flatten", net.op("mean", "GlobalAveragePool", x))
    net.op("softmax", "Softmax", net.dense("dense", x, 8, 6))
    return net


def transformer(changes=None, prefix="", *, fused=False):
    """Fused, it has one op each for its normalization and its GELU, and scales the queries instead of the scores."""
    net = Network([1, 6, 16], changes, prefix)
    gain, shift = 1 + 0.2 * random("gain", 16), 0.2 * random("shift", 16)
    x = net.dense("embed", "x", 16, 16)
    if fused:
        normal = net.op("norm", "LayerNormalization", x, gain, shift)
    else:
        centered = net.op("centered", "Sub", x, net.op("mean", "ReduceMean", x, [-1]))
        variance = net.op("variance", "ReduceMean", net.op("square", "Pow", centered, 2.0), [-1])
        deviation = net.op("deviation", "Sqrt", net.op("padded", "Add", variance, 1e-5))
        normal = net.op("norm", "Add", net.op("gain", "Mul", net.op("unit", "Div", centered, deviation), gain), shift)
    query, key, value = (net.dense(name, normal, 16, 16) for name in ("query", "key", "value"))
    query = net.op("scaled_query", "Mul", query, 0.25) if fused else query
    scores = net.op("scores", "MatMul", query, net.op("keys", "Transpose", key, perm=[0, 2, 1]))
    scores = scores if fused else net.op("scaled", "Mul", scores, 0.25)
    mixed = net.op("mixed", "MatMul", net.op("attention", "Softmax", scores, axis=-1), value)
    x = net.dense("up", net.op("residual", "Add", x, mixed), 16, 32)
    if fused:
        x = net.op("gelu", "Gelu", x)
    else:
        gate = net.op("gate", "Add", net.op("erf", "Erf", net.op("narrow", "Div", x, np.sqrt(2))), 1.0)
        x = net.op("gelu", "Mul", net.op("gated", "Mul", x, gate), 0.5)
    net.dense("down", x, 32, 16)
    return net


def frames(shape):
    return random("frames", 4, *shape[1:]).astype(np.float32)


def record(name, network, **options):
    """Runs a network, or a model file of the convnet, on four random frames."""
    is_network = isinstance(network, Network)
    np.save("frames.npy", frames(network.shape if is_network else [1, 3, 8, 8]))
    model = network.save(f"{name}.onnx") if is_network else network
    return xcheck.run(model, "frames.npy", name=name, jobs=1, **options)


def layers(reference, port, **options):
    return xcheck.layers(record("a", reference), record("b", port), **options)


def scaled(place, factor):
    return {"edit": {place: lambda values: values * factor}}
