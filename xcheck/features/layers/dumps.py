"""Whether an experiment's layers can be had, and which dump in the repo holds them. Nothing here runs a model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from xcheck import registry
from xcheck.adapters.base import hands_over_layers
from xcheck.features.layers.limits import SAME_RUN
from xcheck.graphs import has_graph
from xcheck.judging.pair import Pair
from xcheck.numerics.errors import relative_error
from xcheck.numerics.values import spaced
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import Array, TensorSpec
from xcheck.store.repo import Repo
from xcheck.tasks.judge import Frames

_COMPARED_FRAMES = 8


def can_compare_layers(repo: Repo, a: Experiment, b: Experiment) -> bool:
    """Whether each side can show its layers, is a dump, or has one in the repo. One must name a graph."""
    sides = ((a, b), (b, a))
    return any(map(names_graph, (a, b))) and all(
        names_graph(side) or runtime_shows_layers(side) or is_dump(side, other) or find_dump(repo, side) is not None
        for side, other in sides
    )


def names_graph(experiment: Experiment) -> bool:
    return has_graph(Path(experiment.provenance.model or ""))


def runtime_shows_layers(experiment: Experiment) -> bool:
    made = experiment.provenance
    is_known = made.model is not None and made.runtime in registry.names("runtime")
    return is_known and hands_over_layers(registry.load("runtime", made.runtime or ""))


def is_dump(experiment: Experiment, other: Experiment) -> bool:
    """It holds more tensors than the other side's model has outputs."""
    outputs = max(len(other.outputs), len(other.model_outputs)) if other.provenance.model else 1
    return experiment.has_outputs and len(experiment.outputs) > outputs


def find_dump(repo: Repo, experiment: Experiment) -> Experiment | None:
    """The newest import that holds this experiment's very outputs among its tensors. No name or tag is trusted."""
    return next((dump for dump, pair in dumps_beside(repo, experiment) if _holds_outputs(pair)), None)


def dumps_beside(repo: Repo, experiment: Experiment) -> Iterator[tuple[Experiment, Pair]]:
    """Imports of more tensors on some of the same frames, the newest first, each aligned with the experiment."""
    for other in sorted(repo.experiments(), key=lambda other: other.created, reverse=True):
        if not other.provenance.model and other.has_outputs and len(other.outputs) > max(len(experiment.outputs), 1):
            try:
                yield other, Pair.align(repo.reader(experiment), repo.reader(other), by_number=True)
            except InputError:
                continue


def _holds_outputs(pair: Pair) -> bool:
    own, dump = pair.a.experiment, pair.b.experiment
    in_own, in_dump = pair.join.only(spaced(np.arange(len(pair)), _COMPARED_FRAMES))
    for spec in own.outputs if own.has_outputs else ():
        wanted = _flat(pair.a, spec, in_own)
        sized = (other for other in dump.outputs if _size(other) == _size(spec))
        tolerance = max(SAME_RUN, spec.relative_print_error)
        found = (_flat(pair.b, other, in_dump) for other in sized)
        if not any(v.size == wanted.size and relative_error(v, wanted) <= tolerance for v in found):
            return False
    return own.has_outputs


def _size(spec: TensorSpec) -> int:
    return int(np.prod([size or 0 for size in spec.shape]))


def _flat(side: Frames, spec: TensorSpec, positions: Array) -> Array:
    return np.concatenate([spec.dequantize(np.ravel(frame), np.float32) for frame in side.output(spec.name, positions)])
