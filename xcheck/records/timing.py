"""Per-op timings, as a runtime measures them and as the repo stores them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

DOCUMENT_KIND = "profile"
MAX_EVENTS = 100_000  # distinct ones, however often each ran

Role = Literal["op", "enclosing", "detail", "load"]


@dataclass(frozen=True)
class Statistics:
    """Per inference. What the source does not hold is None."""

    avg: float
    p10: float | None = None
    p50: float | None = None
    p90: float | None = None
    min: float | None = None
    max: float | None = None
    std: float | None = None
    count: int | None = None


@dataclass(frozen=True)
class OpSamples:
    """One op, or one event that encloses ops. A parent's time includes its children's."""

    id: str  # unique within a profile
    name: str
    samples: tuple[float, ...]  # one per inference
    op_types: tuple[str, ...] = ()  # several where ops were fused
    unit: str = "us"  # or cycles
    phase: str = "execute"  # or load
    parent: str | None = None
    delegated: bool = False
    backend: str | None = None
    statistics: Statistics | None = None  # for a source that prints these in place of samples
    aliases: tuple[str, ...] = ()  # the model's nodes and tensors that the op stands for
    detail: bool = False  # repeats time that is counted elsewhere, as a kernel within an op does


@dataclass(frozen=True)
class Profile:
    """Every event has its `statistics`, taken over all samples; the samples themselves may have been thinned."""

    source: str  # the runtime or the importer
    events: tuple[OpSamples, ...]
    latency: OpSamples | None = None  # whole inferences, timed from outside the profiler
    imported_from: str | None = None
    frames_per_inference: int | None = None
    blocks: int | None = None  # the samples come in this many equal blocks, taken at separate times
    yardstick: tuple[float, ...] = ()  # a fixed computation, timed beside each sample of `latency`
    accelerator_requested: bool = False  # known even where no op ended up on it
    notes: tuple[str, ...] = ()
    estimated: bool = False  # by a compiler: nothing ran
    omits_cpu_ops: bool = False  # though other files of its format show them
