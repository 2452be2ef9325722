"""Small helpers for the causes that act on outputs."""

from collections.abc import Callable

import numpy as np

from xcheck.diagnosis.cause import Sample
from xcheck.diagnosis.values import flat
from xcheck.records.tensors import Array, Tensors


def predicting(name: str, change: Callable[[Array], Array]) -> Callable[[Tensors, Tensors], Tensors]:
    """A step's `predict`, from a change to one predicted output."""
    return lambda predicted, observed: {**predicted, name: change(predicted[name])}


def repairing(name: str, change: Callable[[Array], Array]) -> Callable[[Tensors, Array], Tensors]:
    """A step's `repair`, from a change to one of the port's outputs."""
    return lambda observed, rows: {**observed, name: change(observed[name])}


def differing(sample: Sample) -> list[tuple[str, Array, Array]]:
    """The name, the prediction and the port's values of each output that has the right size and the wrong values."""
    pairs = [(name, values, sample.observed[name]) for name, values in sample.predicted.items()]
    return [
        (name, ours, theirs.reshape(ours.shape))
        for name, ours, theirs in pairs
        if ours.size == theirs.size and not np.allclose(flat(ours), flat(theirs), rtol=1e-5, atol=1e-7)
    ]


def called(name: str, sample: Sample) -> str:
    return "its output" if len(sample.predicted) == 1 else f"its output {name}"


def listed(numbers: Array) -> str:
    """As --preprocess takes them."""
    words = [f"{number:.4g}" for number in np.atleast_1d(numbers) + 0.0]
    return words[0] if len(set(words)) == 1 else ":".join(words)
