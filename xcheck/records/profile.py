"""A profile as the repo stores it."""

from dataclasses import dataclass

from xcheck.records.timing import OpSamples

DOCUMENT_KIND = "profile"
MAX_EVENTS = 100_000  # distinct ones, however often each ran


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
