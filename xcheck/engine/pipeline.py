"""Data through preprocessing, a runtime and postprocessing."""

import hashlib
import itertools
import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.adapters.remote import RemoteRuntime
from xcheck.datasets.feeder import Feeder
from xcheck.datasets.hooks import Hook, HookSpec, names_code
from xcheck.datasets.sources import FrameSource
from xcheck.engine.engine import Engine, batch_axis, split_batches, time_batches
from xcheck.formats.model_files import model_files
from xcheck.graphs.metadata import Metadata, read_metadata
from xcheck.records.errors import InputError, ToolError
from xcheck.records.frames import FrameBatch
from xcheck.records.tensors import Stack, Tensors, TensorSpec, stack
from xcheck.tasks.detection import yolo
from xcheck.tasks.detection.yolo import OTHER_CURE, OTHER_HEADS

NONE = "none"
_FRAMES_PER_TASK = 8  # enough to hide the cost of handing a task to a thread
_MOST_DEFAULT_JOBS = 8
_MOST_MODEL_BYTES = 2**30  # of all the copies that parallel jobs load by default


@dataclass(frozen=True)
class Postprocess:
    hook: Hook
    is_built_in: bool = False  # so not the user's code: safe on several threads, and needs no consent
    task: str | None = None  # what its outputs are for, where that is known

    @classmethod
    def load(cls, spec: HookSpec | None, model: Path | None = None, classes: int | None = None) -> "Postprocess | None":
        """What the model's metadata, or else the number of class names, tells of a YOLO head goes into its spec."""
        if spec is None or spec == NONE:
            return None
        if names_code(spec):
            return cls(Hook.load(spec, "--postprocess"))
        if isinstance(spec, str) and yolo.is_yolo(spec):
            metadata = read_metadata(model) if model else Metadata()
            if metadata.yolo_task in OTHER_HEADS:
                head, extras = OTHER_HEADS[metadata.yolo_task]
                raise InputError(
                    f"The model's metadata says that it has {head}, with {extras} that --postprocess yolo does not "
                    f"read. {OTHER_CURE}"
                )
            decoder = yolo.Decoder(spec, metadata.classes or classes)
            hook = Hook(decoder.spec, hashlib.sha256(decoder.spec.encode()).hexdigest(), decoder)
            return cls(hook, is_built_in=True, task="detection")
        raise InputError(f"--postprocess {spec} is unknown. Give file.py:function, yolo[,KEY=VALUE...], or none.")

    def __call__(self, outputs: Tensors, specs: Mapping[str, TensorSpec], frame: str) -> Tensors:
        real = {
            name: specs[name].dequantize(value, np.float32) if name in specs and specs[name].scale else np.array(value)
            for name, value in outputs.items()
        }
        if self.is_built_in:
            return dict(self.hook.function(real))
        returned = self.hook(next(iter(real.values())) if len(real) == 1 else real, frame)
        return {
            key if isinstance(key, str) else "output" if len(returned) == 1 else f"output_{key}": value
            for key, value in returned.items()
        }


@dataclass(frozen=True)
class Pipeline:
    """`indices` are the source's frames that the experiment holds; a frame's position is its place among them."""

    engine: Engine
    source: FrameSource
    indices: Sequence[int]
    feeder: Feeder
    postprocess: Postprocess | None = None
    batch_size: int = 1

    def feeds(self, position: int) -> Tensors:
        return self.feeder.feed(self.source.read(self.indices[position]))

    def finish(self, outputs: Tensors, runtime: Runtime, position: int) -> Tensors:
        """One frame's outputs as the experiment stores them."""
        if self.postprocess is None:
            return outputs
        specs = {spec.name: spec for spec in runtime.outputs}
        return self.postprocess(outputs, specs, self.source.names[self.indices[position]])

    def stored_specs(self, runtime: Runtime) -> tuple[TensorSpec, ...]:
        """The quantization of what `finish` returns. Postprocessed outputs have none."""
        return () if self.postprocess else runtime.outputs

    def default_jobs(self) -> int:
        """One for a shared device, and for the user's own code, which may not be thread-safe."""
        has_hook = isinstance(self.feeder.preprocess, Hook) or (self.postprocess and not self.postprocess.is_built_in)
        if has_hook or not self.engine.adapter.is_parallel(self.engine.options):
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        size = sum(path.stat().st_size for path in model_files(self.engine.model))
        threads = self.engine.options.get("threads") or 1
        return max(1, min(cores // threads, _MOST_DEFAULT_JOBS, _MOST_MODEL_BYTES // max(size, 1)))

    def batches(self, runtime: Runtime, *, jobs: int = 1, start: int = 0) -> Generator[FrameBatch, None, None]:
        """The frames from position `start` on. Which frames share a batch does not depend on `jobs`."""
        size = batch_axis(runtime) or self.batch_size
        step = size * -(-_FRAMES_PER_TASK // size)
        tasks = [range(first, min(first + step, len(self.indices))) for first in range(start, len(self.indices), step)]
        jobs = min(jobs, len(tasks))
        idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()
        idle.put(runtime)
        if jobs <= 1:
            yield from (self._run_task(task, idle) for task in tasks)
            return
        with ExitStack() as opened:
            copies = jobs - 1 if self.engine.adapter.is_parallel(self.engine.options) else 0
            runtimes = [runtime, *self._open_copies(copies, opened)]
            for copy in runtimes[1:]:
                idle.put(copy)
            with closing(_in_order(lambda task: self._run_task(task, idle), tasks, jobs, runtimes)) as results:
                yield from results

    def _open_copies(self, count: int, opened: ExitStack) -> list[Runtime]:
        """All at once, since each waits for a worker to start."""

        def open_copy() -> Runtime:
            return opened.enter_context(self.engine.opened(alone=True))

        with ThreadPoolExecutor(max(count, 1)) as pool:
            opening = [pool.submit(open_copy) for _ in range(count)]
        return [copy.result() for copy in opening]

    def _run_task(self, positions: range, idle: "queue.SimpleQueue[Runtime]") -> FrameBatch:
        names, digests, feeds = [], [], []
        for position in positions:
            frame = self.source.read(self.indices[position])
            names.append(frame.name)
            digests.append(frame.digest)
            feeds.append(self.feeder.feed(frame))
        outputs: list[Tensors] = []
        latencies: list[float] = []
        with _borrowed(idle) as runtime:
            try:
                for results, seconds in time_batches(runtime, split_batches(runtime, feeds, self.batch_size)):
                    outputs += results
                    latencies += [seconds * 1000 / len(results)] * len(results)
            except ToolError as error:
                raise type(error)(f"At frame {names[len(outputs)]}: {error}", error.log) from error
        outputs = [self.finish(raw, runtime, position) for raw, position in zip(outputs, positions)]
        return FrameBatch(names, stack_frames(outputs, names), digests=digests, latencies_ms=latencies)


def stack_frames(frames: Sequence[Tensors], names: Sequence[str]) -> dict[str, Stack]:
    for outputs, name in zip(frames, names):
        if outputs.keys() != frames[0].keys():
            raise InputError(
                f"Frame {name} has the outputs {', '.join(outputs)}, and frame {names[0]} has "
                f"{', '.join(frames[0])}. Every frame must give the same outputs."
            )
    return {output: stack([outputs[output] for outputs in frames]) for output in frames[0]}


@contextmanager
def _borrowed(idle: "queue.SimpleQueue[Runtime]") -> Iterator[Runtime]:
    runtime = idle.get()
    try:
        yield runtime
    finally:
        idle.put(runtime)


def _in_order(
    work: Callable[[range], FrameBatch], tasks: Sequence[range], jobs: int, runtimes: Sequence[Runtime]
) -> Generator[FrameBatch, None, None]:
    """Like Executor.map, but only a few tasks ahead, so that memory stays flat."""
    pool, waiting = ThreadPoolExecutor(jobs), iter(tasks)
    try:
        ahead: deque[Future[FrameBatch]] = deque(pool.submit(work, t) for t in itertools.islice(waiting, 3 * jobs))
        while ahead:
            batch = ahead.popleft().result()
            ahead.extend(pool.submit(work, task) for task in itertools.islice(waiting, 1))
            yield batch
    except BaseException:
        for runtime in runtimes:
            if isinstance(runtime, RemoteRuntime):
                runtime.abort()  # or a hung worker would hold its thread until the timeout
        raise
    finally:
        pool.shutdown(cancel_futures=True)
