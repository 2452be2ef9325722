"""Per-op timings from OpenVINO's counters, which are running averages since the model was compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xcheck.records.errors import InputError
from xcheck.records.tensors import Tensors
from xcheck.records.timing import OpSamples

# An average is cut to whole microseconds, so the nth sample is known only to within n of them. Hence few are taken.
_MOST_WARMUP, _MOST_RUNS = 2, 8
_WHOLE_RUN = "infer"


def profile(runtime: Any, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
    device = runtime.settings["device"].upper()
    if not device.startswith(("CPU", "GPU")):
        raise InputError(
            f"It is not known whether OpenVINO's counters on {device} are samples or averages. "
            "Import the counters of its benchmark_app instead."
        )
    warmup, runs = min(warmup, _MOST_WARMUP), min(runs, _MOST_RUNS)
    compiled = runtime.compile({"PERF_COUNT": True})
    request = compiled.create_infer_request()
    latencies, averages = [], []
    for run in range(warmup + runs):
        request.infer([feeds[run % len(feeds)][spec.name] for spec in runtime.inputs])
        latencies.append(request.latency * 1000)
        averages.append([round(counter.real_time.total_seconds() * 1e6) for counter in request.profiling_info])
    originals = _original_names(compiled)
    # Generated names change from one compilation to the next, so a counter is known by its place.
    ops = [
        OpSamples(
            str(place),
            counter.node_name,
            samples_from_averages(series)[warmup:],
            (counter.node_type,),
            parent=_WHOLE_RUN,
            delegated=not device.startswith("CPU"),
            backend=device,
            aliases=originals.get(counter.node_name, ()),
        )
        for place, (counter, series) in enumerate(zip(request.profiling_info, zip(*averages)))
        if any(series)
    ]
    return [OpSamples(_WHOLE_RUN, _WHOLE_RUN, tuple(latencies[warmup:])), *ops]


def samples_from_averages(averages: Sequence[int]) -> tuple[float, ...]:
    """The series whose running averages, rounded down, these are. Each sum is taken at the middle of its range."""
    sums = [0.0, *(count * average + (count - 1) / 2 for count, average in enumerate(averages, 1))]
    return tuple(max(0.0, after - before) for before, after in zip(sums, sums[1:]))


def _original_names(compiled: Any) -> dict[str, tuple[str, ...]]:
    facts = {op.get_friendly_name(): op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()}
    return {
        name: tuple(original for original in info["originalLayersNames"].astype(str).split(",") if original)
        for name, info in facts.items()
        if "originalLayersNames" in info
    }
