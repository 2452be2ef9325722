"""Runs either side again, for `explain`."""

import queue
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.engine.engine import infer_frames
from xcheck.engine.pipeline import Pipeline
from xcheck.features.explain.case import Job
from xcheck.features.explain.feeds import Feeds
from xcheck.features.explain.outputs import Reading
from xcheck.records.errors import ToolError, XcheckError, some
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array, Tensors

_SLOW_MS = 1.0  # a faster model spends its time in Python, where threads do not help


class Runner:
    """One side's pipeline. `positions` are the sample's frames in that side's experiment, and rows index them."""

    def __init__(self, pipeline: Pipeline, side: Reading, positions: Array, opened: ExitStack) -> None:
        self.pipeline, self._side, self._positions, self._opened = pipeline, side, positions.tolist(), opened
        self._runtimes: dict[str, Runtime] = {}
        self.failures: dict[str, str] = {}  # why, by the options

    def run(self, options: Mapping[str, Any], rows: Array) -> Tensors | None:
        """With these options changed, in batches as it first ran. None if the runtime refuses."""
        try:
            runtime, positions = self._runtime(options), [self._positions[row] for row in rows]
            raw = infer_frames(runtime, [self.pipeline.feeds(at) for at in positions], self.pipeline.batch_size)
            outputs = self._side.fresh([self.pipeline.finish(one, runtime, at) for one, at in zip(raw, positions)])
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
                with engine.with_model(exposed).opened() as runtime:
                    return [_peak(infer_frames(runtime, [self.pipeline.feeds(self._positions[r])])[0]) for r in rows]
        except XcheckError:
            return []

    def has_quantized_weights(self) -> bool:
        """True also for a model whose inputs and outputs are float, and so show no grid."""
        from xcheck.graphs import has_graph, read_graph

        model = self.pipeline.engine.model
        tensors = read_graph(model).tensors.values() if has_graph(model) else ()
        return any(tensor.quantization or (tensor.stored and tensor.dtype == "int8") for tensor in tensors)

    def _runtime(self, options: Mapping[str, Any]) -> Runtime:
        key = _key(options)
        if key not in self._runtimes:
            self._runtimes[key] = self._opened.enter_context(self.pipeline.engine.with_options(options).opened())
        return self._runtimes[key]


class Prober:
    """Runs the reference on changed inputs, on as many threads as `run` would use."""

    def __init__(
        self, pipeline: Pipeline, side: Reading, positions: Array, opened: ExitStack, progress: Progress | None
    ) -> None:
        self._pipeline, self._side, self._positions, self._progress = pipeline, side, positions.tolist(), progress
        self.feeds, self.done = Feeds(pipeline, self._positions[0]), 0
        latency = side.experiment.latency_ms
        threads = pipeline.default_jobs() if latency and latency.p10 > _SLOW_MS else 1
        self._idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()
        for number in range(threads):
            self._idle.put(opened.enter_context(pipeline.engine.opened(alone=number > 0)))
        self._pool = ThreadPoolExecutor(threads) if threads > 1 else None
        if self._pool:
            opened.callback(self._pool.shutdown, cancel_futures=True)

    def __call__(self, jobs: Sequence[Job]) -> list[Tensors | None]:
        results = []
        for outputs in (self._pool.map if self._pool else map)(self._run, jobs):
            results.append(outputs)
            self.done += 1
            if self._progress:
                self._progress(self.done, None)
        return results

    def _run(self, job: Job) -> Tensors | None:
        steps, position = job[0], self._positions[job[1]]
        runtime = self._idle.get()
        try:
            with np.errstate(all="ignore"):
                self.feeds((), position)  # outside the guard below: data that has changed is the user's to know of
                try:
                    (raw,) = infer_frames(runtime, [self.feeds(steps, position)])
                    outputs = self._side.fresh([self._pipeline.finish(raw, runtime, position)])
                except (XcheckError, ValueError):
                    if not steps:
                        raise
                    return None  # the model or a hook refuses what the hypothesis feeds it
            return {name: values[0] for name, values in outputs.items()}
        finally:
            self._idle.put(runtime)


def _key(options: Mapping[str, Any]) -> str:
    return repr(sorted(options.items()))


def _peak(tensors: Tensors) -> tuple[str, float]:
    sizes = {
        name: float(np.abs(values).max())
        for name, values in tensors.items()
        if values.dtype.kind == "f" and values.size
    }
    return max(sizes.items(), key=lambda entry: entry[1], default=("", 0.0))
