"""A bad layer as a model of its own, with one frame's inputs and what should and did come out."""

from dataclasses import dataclass

import numpy as np

from xcheck.diagnosis.layers.errors import difference, rms
from xcheck.diagnosis.layers.pairs import Pair
from xcheck.diagnosis.layers.records import Context
from xcheck.diagnosis.layers.trial import Trial
from xcheck.graphs import Graph
from xcheck.records.tensors import Array, Tensors


@dataclass(frozen=True)
class Specimen:
    """Arrays have the names, shapes and dtypes that `graph` gives them. It is B's, if B has one."""

    graph: Graph
    inputs: Tensors
    expected: Tensors
    actual: Tensors


def specimen(context: Context, pair: Pair) -> Specimen:
    """Of the run on which the layer is furthest off. Raises CannotRunError if A's ops cannot be run alone."""
    trial, port = Trial(context, pair), context.pairs.b
    if port.graph:
        graph, tap, expected = port.graph, pair.b.tap, pair.layout.to_b(trial.plain, pair.b.shape)
        inputs, actual = {point.name: port.values(point) for point in trial.port_span.sources}, port.values(pair.b)
    else:
        graph, tap, inputs, expected, actual = (
            context.executor.graph,
            pair.a.tap,
            trial.inputs,
            trial.plain,
            trial.actual,
        )
    run = int(np.argmax([rms(gap) for gap in difference(actual, expected)]))
    return Specimen(
        graph,
        {name: _encoded(graph, name, values[run]) for name, values in inputs.items()},
        {tap: _encoded(graph, tap, expected[run])},
        {tap: _encoded(graph, tap, actual[run])},
    )


def _encoded(graph: Graph, name: str, real: Array) -> Array:
    tensor = graph.tensors[name]
    return tensor.quantization.quantize(real) if tensor.quantization else np.asarray(real, tensor.dtype or "float32")
