"""Per-op timings as a runtime measures them."""

from __future__ import annotations

from dataclasses import dataclass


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
