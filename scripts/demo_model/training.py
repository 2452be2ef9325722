"""Backpropagation and AdamW for the layers of `network`."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from demo_model.network import INPUT, KERNEL_SIZE, LAYERS, LOGITS, OUTPUT, Floats, Layer, Tensors, forward, patches

BATCH_SIZE = 64
PEAK_LEARNING_RATE = 5e-3
WARMUP_STEPS = 200
WEIGHT_DECAY = 0.03


def train(images: Floats, labels: NDArray[np.int64], epochs: int, seed: int) -> Tensors:
    """Return weights and biases by name, fitted by cross-entropy."""
    rng = np.random.default_rng(seed)
    parameters = _initial_parameters(images.shape[-1], rng)
    batch_count = len(images) // BATCH_SIZE
    optimizer = _AdamW(parameters, total_steps=epochs * batch_count)
    for epoch in range(1, epochs + 1):
        correct = 0
        for batch in np.array_split(rng.permutation(len(images)), batch_count):
            # Every class survives a quarter turn, which makes it free extra data.
            activations = forward(parameters, np.rot90(images[batch], int(rng.integers(4)), axes=(1, 2)))
            correct += int((activations[OUTPUT].argmax(axis=1) == labels[batch]).sum())
            optimizer.step(_gradients(parameters, activations, labels[batch]))
        print(f"epoch {epoch}: {correct / len(images):.1%} of the training images", flush=True)
    return parameters


def _initial_parameters(input_channels: int, rng: np.random.Generator) -> Tensors:
    channels = {INPUT: input_channels} | {layer.name: layer.channels for layer in LAYERS}
    parameters = {}
    for layer in LAYERS:
        if layer.kind in ("conv", "dense"):
            window = (KERNEL_SIZE, KERNEL_SIZE) if layer.kind == "conv" else ()
            shape = (layer.channels, *window, channels[layer.inputs[0]])
            variance = (2 if layer.relu else 1) / math.prod(shape[1:])
            parameters[layer.weights] = rng.normal(0, math.sqrt(variance), shape).astype(np.float32)
            parameters[layer.bias] = np.zeros(layer.channels, np.float32)
    return parameters


def _gradients(parameters: Tensors, activations: Tensors, labels: NDArray[np.int64]) -> Tensors:
    gradients = {name: np.zeros_like(values) for name, values in activations.items()}
    # Softmax and cross-entropy are differentiated together, so the walk starts at the logits.
    targets = np.eye(LAYERS[-1].channels, dtype=np.float32)[labels]
    gradients[LOGITS] = (activations[OUTPUT] - targets) / len(labels)
    for layer in reversed(LAYERS[:-1]):
        gradient = gradients[layer.name] * (activations[layer.name] > 0) if layer.relu else gradients[layer.name]
        source_name = layer.inputs[0]
        source = activations[source_name]
        match layer.kind:
            case "conv":
                rows = gradient.reshape(-1, layer.channels)
                weights = parameters[layer.weights]
                gradients[layer.weights] = (rows.T @ patches(layer, source)).reshape(weights.shape)
                gradients[layer.bias] = rows.sum(axis=0)
                if source_name != INPUT:
                    gradients[source_name] += _conv_source_gradient(layer, weights, gradient)
            case "add":
                for name in layer.inputs:
                    gradients[name] += gradient
            case "pool":
                gradients[source_name] += gradient[:, None, None, :] / math.prod(source.shape[1:3])
            case "dense":
                gradients[layer.weights] = gradient.T @ source
                gradients[layer.bias] = gradient.sum(axis=0)
                gradients[source_name] += gradient @ parameters[layer.weights]
    return {name: gradients[name] for name in parameters}


def _conv_source_gradient(layer: Layer, weights: Floats, gradient: Floats) -> Floats:
    batch, output_size = gradient.shape[:2]
    size = output_size * layer.stride
    before, after = layer.padding
    padded = np.zeros((batch, before + size + after, before + size + after, weights.shape[-1]), np.float32)
    rows = gradient.reshape(-1, layer.channels)
    for top, left in itertools.product(range(KERNEL_SIZE), repeat=2):
        seen = padded[:, top : top + size : layer.stride, left : left + size : layer.stride]
        seen += (rows @ weights[:, top, left]).reshape(seen.shape)
    return padded[:, before : before + size, before : before + size]


class _AdamW:
    """Updates parameters in place, with a linear warmup and a cosine decay of the learning rate."""

    MEAN_DECAY = 0.9
    SQUARE_DECAY = 0.99

    def __init__(self, parameters: Tensors, total_steps: int) -> None:
        self._parameters = parameters
        self._total_steps = total_steps
        self._steps = 0
        self._means = {name: np.zeros_like(values) for name, values in parameters.items()}
        self._squares = {name: np.zeros_like(values) for name, values in parameters.items()}

    def step(self, gradients: Tensors) -> None:
        self._steps += 1
        warmup = min(1, self._steps / WARMUP_STEPS)
        rate = PEAK_LEARNING_RATE * warmup * (1 + math.cos(math.pi * self._steps / self._total_steps)) / 2
        for name, gradient in gradients.items():
            self._means[name] += (1 - self.MEAN_DECAY) * (gradient - self._means[name])
            self._squares[name] += (1 - self.SQUARE_DECAY) * (gradient**2 - self._squares[name])
            mean = self._means[name] / (1 - self.MEAN_DECAY**self._steps)
            square = self._squares[name] / (1 - self.SQUARE_DECAY**self._steps)
            self._parameters[name] -= rate * (mean / (np.sqrt(square) + 1e-8) + WEIGHT_DECAY * self._parameters[name])
