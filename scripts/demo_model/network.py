"""The network as a list of layers, and its forward pass in numpy.

Activations are NHWC and kernels OHWI, as in TFLite. A layer's name is its output tensor's name in every file.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from xcheck.samples import CLASSES

Floats = NDArray[np.float32]
Tensors = dict[str, Floats]

INPUT = "image"
LOGITS = "logits"
OUTPUT = "probabilities"
KERNEL_SIZE = 3


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Literal["conv", "add", "pool", "dense", "softmax"]
    inputs: tuple[str, ...]
    channels: int
    stride: int = 1
    relu: bool = False

    @property
    def weights(self) -> str:
        return f"{self.name}_weights"

    @property
    def bias(self) -> str:
        return f"{self.name}_bias"

    @property
    def padding(self) -> tuple[int, int]:
        """Pixels before and after, as TFLite's SAME pads an even size."""
        total = KERNEL_SIZE - self.stride
        return total // 2, total - total // 2


LAYERS = (
    Layer("conv1", "conv", (INPUT,), 12, stride=2, relu=True),
    Layer("conv2", "conv", ("conv1",), 24, stride=2, relu=True),
    Layer("conv3", "conv", ("conv2",), 24, relu=True),
    Layer("conv4", "conv", ("conv3",), 24),
    Layer("residual", "add", ("conv2", "conv4"), 24, relu=True),
    Layer("conv5", "conv", ("residual",), 32, stride=2, relu=True),
    Layer("pool", "pool", ("conv5",), 32),
    Layer(LOGITS, "dense", ("pool",), len(CLASSES)),
    Layer(OUTPUT, "softmax", (LOGITS,), len(CLASSES)),
)


def forward(parameters: Tensors, images: Floats) -> Tensors:
    """Return the input and every layer's output, by name."""
    activations = {INPUT: images}
    for layer in LAYERS:
        output = _apply(layer, parameters, [activations[name] for name in layer.inputs])
        activations[layer.name] = np.maximum(output, 0) if layer.relu else output
    return activations


def patches(layer: Layer, source: Floats) -> Floats:
    """Return one row for each output pixel of a convolution, holding the inputs that its kernel sees."""
    padded = np.pad(source, ((0, 0), layer.padding, layer.padding, (0, 0)))
    windows = sliding_window_view(padded, (KERNEL_SIZE, KERNEL_SIZE), axis=(1, 2))[:, :: layer.stride, :: layer.stride]
    return windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, KERNEL_SIZE**2 * source.shape[-1])


def _apply(layer: Layer, parameters: Tensors, sources: list[Floats]) -> Floats:
    source = sources[0]
    match layer.kind:
        case "conv":
            batch, height, width, _ = source.shape
            rows = patches(layer, source) @ parameters[layer.weights].reshape(layer.channels, -1).T
            return rows.reshape(batch, height // layer.stride, width // layer.stride, -1) + parameters[layer.bias]
        case "add":
            return source + sources[1]
        case "pool":
            return np.asarray(source.mean(axis=(1, 2)))
        case "dense":
            return source @ parameters[layer.weights].T + parameters[layer.bias]
        case "softmax":
            powers = np.exp(source - source.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
