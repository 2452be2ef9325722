"""Measures a model's activations, as a quantizer does before it rounds them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xcheck.engine.session import Session
from xcheck.graphs import Graph
from xcheck.records.tensors import Array, Tensors


def activation_ranges(
    session: Session, graph: Graph, names: Sequence[str], frames: Sequence[Tensors]
) -> list[dict[str, tuple[float, float]]]:
    """For each frame, the lowest and highest finite value of these tensors, where they hold floats."""
    found = []
    with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
        path = Path(folder) / graph.path.name
        order = graph.expose([name for name in names if name not in graph.inputs], path)
        with session.of_model(path) as exposed:
            for feeds in frames:
                outputs = exposed.infer_whole(exposed.as_batch([feeds]))
                # Some runtimes rename tensors, and all keep their order.
                tensors = dict(zip(graph.inputs, feeds.values()))
                tensors |= outputs if outputs.keys() >= set(order) else dict(zip(order, outputs.values()))
                floats = {name: tensors[name] for name in names if name in tensors and tensors[name].dtype.kind == "f"}
                found.append({name: _ends(values) for name, values in floats.items()})
    return found


def overall(ranges: Sequence[dict[str, tuple[float, float]]]) -> dict[str, tuple[float, float]]:
    return {name: (min(one[name][0] for one in ranges), max(one[name][1] for one in ranges)) for name in ranges[0]}


def _ends(values: Array) -> tuple[float, float]:
    known = np.isfinite(values)
    return float(values.min(initial=0, where=known)), float(values.max(initial=0, where=known))
