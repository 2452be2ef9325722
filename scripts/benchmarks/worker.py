"""What the way to a worker and back adds to a frame, for MobileNet's input."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from scripts.benchmarks import harness
from xcheck.adapters.base import Runtime
from xcheck.adapters.hosting import open_here
from xcheck.engine.engine import Engine
from xcheck.records.tensors import Tensors

_MOST_MS = 0.2
_TURNS, _FRAMES_PER_TURN = 40, 50


def _milliseconds(runtime: Runtime, feeds: Tensors) -> float:
    """Of a frame, as the caller waits for it."""
    times = []
    for _ in range(_FRAMES_PER_TURN):
        began = time.perf_counter()
        runtime.timed_infer(feeds)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def measure(folder: Path) -> Iterator[harness.Figure]:
    engine = Engine.choose(harness.SHARED_DATA / "models/mobilenet-v1/float.onnx")
    here = open_here(engine.adapter.__module__, engine.adapter.__name__, engine.name, str(engine.model), engine.options)
    with closing(here), engine.opened() as remote:
        (spec,) = here.inputs
        feeds = {spec.name: np.random.default_rng(0).random([size or 1 for size in spec.shape], np.float32)}
        turns = [(_milliseconds(here, feeds), _milliseconds(remote, feeds)) for _ in range(_TURNS)]
    added = statistics.median(through - direct for direct, through in turns)
    direct = statistics.median(direct for direct, _ in turns)
    what = f"A frame of MobileNet ({feeds[spec.name].nbytes / 1000:,.0f} kB) through a worker, against a direct call"
    yield harness.Figure(what, f"{added:.2f} ms more (on {direct:.2f} ms)", f"at most {_MOST_MS} ms", added <= _MOST_MS)
