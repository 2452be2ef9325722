"""Runs either side again, for `explain`."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.engine.pipeline import Pipeline
from xcheck.engine.session import Session
from xcheck.features.explain.case import Job
from xcheck.features.explain.feeds import Feeds
from xcheck.features.explain.outputs import Reading
from xcheck.records.errors import ToolError, XcheckError, some
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array, Tensors

_SLOW_MS = 1.0  # a faster model spends its time in Python, where threads do not help


class Runner:
    """One side's pipeline. `positions` are the sample's frames in that side's experiment, and rows index them."""

    def __init__(
        self, pipeline: Pipeline, side: Reading, positions: Array, opened: ExitStack, progress: Progress | None = None
    ) -> None:
        self.pipeline, self._side, self._positions, self._opened = pipeline, side, positions.tolist(), opened
        self._progress, self._done = progress, 0
        self.failures: dict[str, str] = {}  # why, by the options

    @cached_property
    def session(self) -> Session:
        return self._opened.enter_context(Session(self.pipeline.engine))

    @cached_property
    def feeds(self) -> Feeds:
        return Feeds(self.pipeline, self._positions[0])

    def run(self, options: Mapping[str, Any], rows: Array) -> Tensors | None:
        """With these options changed, in batches as it first ran. None if the runtime refuses."""
        try:
            batch = self.pipeline.run(self.session.variant(options), [self._positions[row] for row in rows])
            outputs = self._side.fresh(
                [{name: frames[row] for name, frames in batch.outputs.items()} for row in range(len(batch))]
            )
            if empty := [name for name, values in outputs.items() if not values.size]:
                raise ToolError(f"The runtime gave no values for {some(empty)}.")
        except XcheckError as error:
            self.failures[_key(options)] = str(error)
            return None
        return outputs

    def has_failed(self, options: Mapping[str, Any]) -> bool:
        return _key(options) in self.failures

    def equivalents(self, rows: Array) -> list[Tensors]:
        engine = self.pipeline.engine
        runs = (self.run(options, rows) for options in engine.adapter.equivalents(engine.options))
        return [outputs for outputs in runs if outputs is not None]

    def peaks(self, rows: Array) -> list[tuple[str, float]]:
        """Each frame's largest activation, and its tensor. Empty where the model's tensors cannot be exposed."""
        from xcheck.graphs import has_graph, read_graph

        engine = self.pipeline.engine
        if not has_graph(engine.model):
            return []
        try:
            with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
                graph, exposed = read_graph(engine.model), Path(folder) / engine.model.name
                graph.expose(graph.activations(), exposed)
                with self.session.of_model(exposed) as session:
                    return [_peak(session.infer([self.pipeline.feeds(self._positions[r])])[0]) for r in rows]
        except XcheckError:
            return []

    def has_quantized_weights(self) -> bool:
        """True also for a model whose inputs and outputs are float, and so show no grid."""
        from xcheck.graphs import has_graph, read_graph

        model = self.pipeline.engine.model
        tensors = read_graph(model).tensors.values() if has_graph(model) else ()
        return any(tensor.quantization or (tensor.stored and tensor.dtype == "int8") for tensor in tensors)

    def __call__(self, jobs: Sequence[Job]) -> list[Tensors | None]:
        """On changed inputs, on as many threads as `run` would use."""
        latency, results = self._side.experiment.latency_ms, []
        threads = self.pipeline.default_jobs() if latency and latency.p10 > _SLOW_MS else 1
        self.feeds((), self._positions[0])
        for outputs in self.session.map(self._probe, jobs, threads):
            results.append(outputs)
            self._done += 1
            if self._progress:
                self._progress(self._done, None)
        return results

    @np.errstate(all="ignore")
    def _probe(self, job: Job) -> Tensors | None:
        steps, position = job[0], self._positions[job[1]]
        self.feeds((), position)  # outside the guard below: data that has changed is the user's to know of
        try:
            (raw,) = self.session.infer([self.feeds(steps, position)])
            outputs = self._side.fresh([self.pipeline.finish(raw, self.session, position)])
        except (XcheckError, ValueError):
            if not steps:
                raise
            return None  # the model or a hook refuses what the hypothesis feeds it
        return {name: values[0] for name, values in outputs.items()}


def _key(options: Mapping[str, Any]) -> str:
    return repr(sorted(options.items()))


def _peak(tensors: Tensors) -> tuple[str, float]:
    sizes = {
        name: float(np.abs(values).max())
        for name, values in tensors.items()
        if values.dtype.kind == "f" and values.size
    }
    return max(sizes.items(), key=lambda entry: entry[1], default=("", 0.0))
