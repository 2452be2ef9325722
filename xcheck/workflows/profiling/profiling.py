"""`run --profile`: a pass of its own, on a few frames that are decoded beforehand, with nothing running beside it.

A machine's speed drifts, so samples from one moment agree with each other far better than two runs do. The pass is
therefore cut into blocks with pauses between them, and a comparison takes its noise from how the blocks differ.
"""

import dataclasses
import shlex
import time
from collections.abc import Sequence

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.adapters.remote import RemoteRuntime
from xcheck.checks.timing.timings import summarized
from xcheck.records.errors import InputError, ToolError, XcheckError, note, warn
from xcheck.records.experiment import Experiment
from xcheck.records.plain import to_plain
from xcheck.records.profile import DOCUMENT_KIND, Profile
from xcheck.records.tensors import Tensors
from xcheck.records.timing import OpSamples
from xcheck.store.repo import Repo
from xcheck.workflows.execution.engine import batch_axis
from xcheck.workflows.execution.pipeline import Pipeline
from xcheck.workflows.profiling.op_origins import with_origins
from xcheck.workflows.sharing.secrets import Secrets

_MOST_FRAMES = 8
_MOST_FEED_BYTES = 64 * 2**20
_FEWEST_BLOCKS, _MOST_BLOCKS = 3, 8
_FEWEST_RUNS, _MOST_RUNS = 3, 30  # per block
_WARMUP = 3
_BLOCK_SECONDS = 0.08
_PAUSE_SECONDS = 0.1
_PATIENCE_SECONDS = 20.0
_LONGEST_YARDSTICK_SECONDS = 0.03
_SQUARE = np.full((48, 48), 0.5, np.float32)  # too small for BLAS to use threads


def record_profile(store: Repo, experiment: Experiment, pipeline: Pipeline) -> None:
    try:
        profile = _measure(pipeline, Secrets(experiment))
    except XcheckError:
        raise
    except Exception as error:
        raise ToolError(
            f"Profiling failed: {str(error).strip().rstrip('.')}. The frames of {experiment.label} are stored; "
            "the same command with --resume tries the profile again."
        ) from error
    store.attach(experiment, DOCUMENT_KIND, to_plain(profile))
    note(f"Stored the timings. Next: xcheck profile {shlex.quote(experiment.label)}")


def _measure(pipeline: Pipeline, secrets: Secrets) -> Profile:
    engine, began = pipeline.engine, time.perf_counter()
    with engine.opened() as runtime:
        seconds = runtime.load_seconds if isinstance(runtime, RemoteRuntime) else time.perf_counter() - began
        load = OpSamples("load", "Open the model", (seconds * 1e6,), phase="load")
        feeds, frames = _feeds(pipeline, runtime)
        sampler = _Sampler(runtime, engine.name, feeds)
        sampler.take_blocks()
    notes = []
    if sampler.refusal:
        notes.append(f"There are no per-op times, only load time and latency. {secrets.text(sampler.refusal)}")
        warn(notes[-1])
    events = with_origins(_joined(sampler.blocks), engine.model)
    if not any(event.phase == "load" for event in events):
        events.insert(0, load)
    return Profile(
        source=engine.name,
        events=summarized(events, engine.name),
        latency=summarized([OpSamples("latency", "Latency", tuple(sampler.latencies))], engine.name)[0],
        frames_per_inference=frames,
        blocks=len(sampler.blocks),
        yardstick=tuple(sampler.yardstick),
        notes=tuple(notes),
    )


def _feeds(pipeline: Pipeline, runtime: Runtime) -> tuple[list[Tensors], int]:
    """A few batches of the first frame's shape, from across the data, and the number of frames in each."""
    first = pipeline.feeds(0)
    size = sum(value.nbytes for value in first.values())
    count = max(1, min(_MOST_FRAMES, len(pipeline.indices), _MOST_FEED_BYTES // max(size, 1)))
    others = (pipeline.feeds(number * len(pipeline.indices) // count) for number in range(1, count))
    frames = [first, *(feeds for feeds in others if all(feeds[k].shape == first[k].shape for k in first))]
    rows = batch_axis(runtime) or min(pipeline.batch_size, len(pipeline.indices))
    if rows == 1 or any(value.shape[:1] != (1,) for value in first.values()):
        return frames, 1
    return [{name: np.concatenate([frames[row % len(frames)][name] for row in range(rows)]) for name in first}], rows


class _Sampler:
    def __init__(self, runtime: Runtime, name: str, feeds: list[Tensors]) -> None:
        self._runtime, self._name, self._feeds = runtime, name, feeds
        self.blocks: list[list[OpSamples]] = []
        self.latencies: list[float] = []
        self.yardstick: list[float] = []
        self.refusal = ""

    def take_blocks(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        seconds = min(self._round_trip(run) for run in range(_WARMUP))
        runs = max(_FEWEST_RUNS, min(_MOST_RUNS, int(_BLOCK_SECONDS / seconds)))
        while len(self.blocks) < (_MOST_BLOCKS if time.monotonic() < deadline else _FEWEST_BLOCKS):
            time.sleep(_PAUSE_SECONDS if self.blocks else 0)
            self.blocks.append(self._ops(_WARMUP if runs > _FEWEST_RUNS else 1, runs))
            if seconds < _BLOCK_SECONDS:
                self._infer(0)  # the profiler's copy of the model has pushed this one out of the caches
            for run in range(runs):
                self.latencies.append(self._infer(run) * 1e6)
                self.yardstick.append(_time_yardstick(min(seconds, _LONGEST_YARDSTICK_SECONDS)))

    def _infer(self, run: int) -> float:
        """Seconds, without the way to a worker or a device: that would drown a small model's own time."""
        return max(self._runtime.warm_latency(self._feeds[run % len(self._feeds)]), 1e-9)

    def _round_trip(self, run: int) -> float:
        began = time.perf_counter()
        self._infer(run)
        return max(time.perf_counter() - began, 1e-9)

    def _ops(self, warmup: int, runs: int) -> list[OpSamples]:
        if self.refusal:
            return []
        try:
            ops = self._runtime.profile(self._feeds, warmup, runs)
        except InputError as error:
            ops, self.refusal = [], str(error)
        if not ops:
            self.refusal = self.refusal or f"The runtime {self._name} does not time its ops."
        return ops


def _time_yardstick(seconds: float) -> float:
    """Microseconds for a fixed computation. It repeats as long as an inference lasts, to be interrupted alike."""
    began, repeats = time.perf_counter(), 0
    while repeats < 8 or time.perf_counter() - began < seconds:
        _SQUARE @ _SQUARE
        repeats += 1
    return round((time.perf_counter() - began) * 1e6 / repeats, 4)


def _joined(blocks: Sequence[Sequence[OpSamples]]) -> list[OpSamples]:
    """Each event with its samples from all blocks. An op that did not run in a block took no time there."""
    if not all(blocks):
        return []
    by_id = [{event.id: event for event in block} for block in blocks]
    runs = min(max(len(event.samples) for event in block) for block in blocks)
    joined = []
    for identifier in dict.fromkeys(identifier for block in by_id for identifier in block):
        event = next(block[identifier] for block in by_id if identifier in block)
        absent = (0.0,) * runs if event.phase == "execute" else ()
        parts = [block[event.id].samples[:runs] if event.id in block else absent for block in by_id]
        joined.append(dataclasses.replace(event, samples=tuple(float(sample) for part in parts for sample in part)))
    return joined
