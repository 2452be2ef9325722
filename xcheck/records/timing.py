"""Per-op timings as a runtime measures them."""

from __future__ import annotations

from dataclasses import dataclass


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
