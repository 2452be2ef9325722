"""The memory that `layers` needs for a ResNet-50, built here with random weights."""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from scripts.benchmarks.harness import Figure, cost, memory_under, xcheck

_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


class ResNet50:
    """With batch normalization as an op of its own, which makes the most tensors."""

    def __init__(self) -> None:
        self.nodes, self.stored = [], []
        self._rng, self._numbers = np.random.default_rng(0), itertools.count()
        x = self.op("Relu", [self.conv("image", 3, 64, 7, 2)])
        x, channels = self.op("MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
        for width, blocks in _STAGES:
            for block in range(blocks):
                x, channels = self.bottleneck(x, channels, width, 2 if block == 0 and width > 64 else 1), 4 * width
        x = self.op("Flatten", [self.op("GlobalAveragePool", [x])])
        self.output = self.op("Gemm", [x, self.store(self._rng.normal(0, 0.02, (1000, channels)))], transB=1)

    def bottleneck(self, x, channels, width, stride):
        y = self.op("Relu", [self.conv(x, channels, width, 1, 1)])
        y = self.op("Relu", [self.conv(y, width, width, 3, stride)])
        shortcut = x if channels == 4 * width else self.conv(x, channels, 4 * width, 1, stride)
        return self.op("Relu", [self.op("Add", [self.conv(y, width, 4 * width, 1, 1), shortcut])])

    def conv(self, x, inputs, outputs, size, stride):
        weights = self._rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        x = self.op("Conv", [x, self.store(weights)], strides=[stride] * 2, pads=[size // 2] * 4)
        ranges = ((0.8, 1.2), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2))
        return self.op("BatchNormalization", [x, *(self.store(self._rng.uniform(*r, outputs)) for r in ranges)])

    def op(self, op_type, inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"{op_type}{next(self._numbers)}"], **attributes))
        return self.nodes[-1].output[0]

    def store(self, values):
        self.stored.append(numpy_helper.from_array(values.astype(np.float32), f"w{next(self._numbers)}"))
        return self.stored[-1].name

    def save(self, path):
        ends = [("image", [1, 3, 224, 224]), (self.output, [1, 1000])]
        image, logits = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in ends)
        graph = helper.make_graph(self.nodes, "resnet50", [image], [logits], self.stored)
        onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)


def measure(folder: Path) -> list[Figure]:
    model, repo = ResNet50(), ("--repo", folder / "xcheck.db")
    model.save(folder / "reference.onnx")
    # A sound port with float16 weights is the costliest case: every layer's error is traced to the output.
    for tensor in model.stored:
        rounded = numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    model.save(folder / "port.onnx")
    np.save(folder / "frames.npy", np.random.default_rng(1).random((8, 3, 224, 224), np.float32))
    for name in ("reference", "port"):
        cost(xcheck("run", folder / f"{name}.onnx", "--data", folder / "frames.npy", "--name", name, *repo))
    found = cost(xcheck("layers", "reference", "port", *repo))
    return [
        memory_under("Peak memory on ResNet-50", found, 2000),
        Figure("Time on ResNet-50", f"{found.seconds:.0f} s", "", None),
    ]
