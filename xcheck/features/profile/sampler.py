"""`run --profile`: a pass of its own, on a few frames that are decoded beforehand, with nothing running beside it.

A machine's speed drifts, so samples from one moment agree with each other far better than two runs do. The pass is
therefore cut into blocks with pauses between them, and a comparison takes its noise from how the blocks differ.
"""

import dataclasses
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.adapters.remote import RemoteRuntime
from xcheck.engine.pipeline import Pipeline
from xcheck.engine.session import Session, runtime_errors
from xcheck.numerics.timings import family, summarized
from xcheck.recording.secrets import Secrets
from xcheck.records.errors import InputError, ToolError, note, warn
from xcheck.records.experiment import Experiment
from xcheck.records.plain import to_plain
from xcheck.records.tensors import Tensors
from xcheck.records.timing import DOCUMENT_KIND, OpSamples, Profile
from xcheck.store.repo import Repo

_RENAMED = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$|_token_\d+$|/WithoutBiases$|_quant$|/MatMulAddFusion$|^fused ")
# What runtimes fold into the op that comes before.
_FOLDED = frozenset(
    ("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Add", "Mul", "BatchNormalization")
)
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


def with_origins(events: list[OpSamples], model: Path) -> list[OpSamples]:
    """The events, with the nodes that each stands for as its aliases. Other formats' events stay as they are."""
    if model.suffix.lower() != ".onnx" or not events:
        return events
    import onnx
    from google.protobuf.message import DecodeError

    try:
        nodes = [node for node in onnx.load(model, load_external_data=False).graph.node if node.output]
    except DecodeError:  # a runtime may read what the onnx package cannot; its own names then stand
        return events
    owned: dict[int, list[Any]] = {}
    owners = _owners(events, nodes)
    for node in nodes:
        if node.output[0] in owners:
            owned.setdefault(owners[node.output[0]], []).append(node)
    return [_described(event, owned[index]) if index in owned else event for index, event in enumerate(events)]


def _owners(events: Sequence[OpSamples], nodes: Sequence[Any]) -> dict[str, int]:
    """For each node, by its first output, the index of the event in which it ran."""
    producers = {node.output[0]: node for node in nodes}
    named = producers | {node.name: node for node in nodes if node.name}
    owners: dict[str, int] = {}
    for index, event in enumerate(events):
        if not event.op_types:
            continue
        original = _RENAMED.sub("", event.name)
        node = named.get(event.name) or (producers if "_nchwc" in event.name else named).get(original)
        for found in (*_chain(node, event, producers), *(named[name] for name in event.aliases if name in named)):
            owners.setdefault(found.output[0], index)
    for node in nodes:
        sources = [owners[name] for name in node.input if name in owners]
        if sources and node.op_type in _FOLDED and _can_fold(events[max(sources)]):
            owners.setdefault(node.output[0], max(sources))
    return owners


def _can_fold(event: OpSamples) -> bool:
    return family(event.op_types[0]) in ("convolution", "matmul")


def _chain(node: Any, event: OpSamples, producers: dict[str, Any]) -> list[Any]:
    """A fused op may be named after its last node: that node, and those back to one of the op's own type."""
    chain = [] if node is None else [node]
    while chain and _can_fold(event) and chain[-1].op_type in _FOLDED and len(chain) <= len(_FOLDED):
        source = producers.get(chain[-1].input[0])
        if source is None:
            break
        chain.append(source)
    return chain if chain and family(chain[-1].op_type) == family(event.op_types[0]) else chain[:1]


def _described(event: OpSamples, nodes: Sequence[Any]) -> OpSamples:
    names = [name for node in nodes for name in (node.name, node.output[0]) if name]
    folded = [node.op_type for node in nodes[1:] if family(node.op_type) != family(event.op_types[0])]
    name = event.name if nodes[0].name in event.name else nodes[0].name
    return dataclasses.replace(
        event,
        name=name,
        op_types=tuple(dict.fromkeys((*event.op_types, *folded))),
        aliases=tuple(alias for alias in dict.fromkeys((event.name, *event.aliases, *names)) if alias != name),
    )


def record_profile(store: Repo, experiment: Experiment, pipeline: Pipeline) -> None:
    try:
        profile = _measure(pipeline, Secrets(experiment))
    except ToolError as error:
        raise type(error)(
            f"Profiling failed: {str(error).strip().rstrip('.')}. The frames of {experiment.label} are stored; "
            "the same command with --resume tries the profile again.",
            error.log,
        ) from error
    store.attach(experiment, DOCUMENT_KIND, to_plain(profile))
    note(f"Stored the timings. Next: xcheck profile {shlex.quote(experiment.label)}")


def _measure(pipeline: Pipeline, secrets: Secrets) -> Profile:
    engine, began = pipeline.engine, time.perf_counter()
    with Session(engine) as session:
        runtime = session.runtime
        seconds = runtime.load_seconds if isinstance(runtime, RemoteRuntime) else time.perf_counter() - began
        load = OpSamples("load", "Open the model", (seconds * 1e6,), phase="load")
        feeds, frames = _feeds(pipeline, session)
        sampler = _Sampler(runtime, engine.name, feeds)
        with runtime_errors():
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


def _feeds(pipeline: Pipeline, session: Session) -> tuple[list[Tensors], int]:
    """A few batches of the first frame's shape, from across the data, and the number of frames in each."""
    first = pipeline.feeds(0)
    size = sum(value.nbytes for value in first.values())
    count = max(1, min(_MOST_FRAMES, len(pipeline.indices), _MOST_FEED_BYTES // max(size, 1)))
    others = (pipeline.feeds(number * len(pipeline.indices) // count) for number in range(1, count))
    frames = [first, *(feeds for feeds in others if all(feeds[k].shape == first[k].shape for k in first))]
    rows = session.fixed_batch_size or min(pipeline.batch_size, len(pipeline.indices))
    if rows == 1 or any(value.shape[:1] != (1,) for value in first.values()):
        return frames, 1
    return [session.as_batch([frames[row % len(frames)] for row in range(rows)])], rows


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
