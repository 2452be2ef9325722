"""Frames on their way from a runtime or an importer to the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from xcheck.records.tensors import Array, Stack
from xcheck.records.truth import FrameTruth

DIGEST_BYTES = 16
# Pads a short list of classes, and stands for a missing label. Class -1 is real: see --class-offset.
NO_CLASS = int(np.iinfo(np.int32).min)

# Called with the work done so far and the total, where that is known.
Progress = Callable[[int, int | None], None]


@dataclass(frozen=True)
class FrameBatch:
    """Consecutive frames. A source gives whole `outputs`, or only `classes`, best first, with or without `scores`."""

    names: Sequence[str]
    outputs: Mapping[str, Stack] = field(default_factory=dict)
    classes: Array | None = None  # frames x k output indices, padded with NO_CLASS
    scores: Array | None = None  # frames x k
    labels: Sequence[int | None] | None = None
    digests: Sequence[bytes | None] | None = None
    latencies_ms: Sequence[float] | None = None
    truths: Sequence[FrameTruth | None] | None = None

    def __len__(self) -> int:
        return len(self.names)
