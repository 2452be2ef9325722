"""A look over one side's frames, for a judge that must learn what its outputs hold."""

from collections.abc import Iterator

import numpy as np

from xcheck.checks.judge import BLOCK_BYTES, Side
from xcheck.records.tensors import Array

_SAMPLE_RUNS, _SHORTEST_RUN, _LONGEST_RUN = 4, 3, 16
_SAMPLE_BYTES = 4 * 2**20


def position_blocks(side: Side) -> Iterator[Array]:
    frames, step = side.experiment.frames, side.frames_within(BLOCK_BYTES)
    return (np.arange(start, min(start + step, frames)) for start in range(0, frames, step))


def sample_of(side: Side, count: int) -> Array:
    """Some of `count` places, in a few runs of neighbors, since frames are stored in chunks."""
    length = min(max(side.frames_within(_SAMPLE_BYTES) // _SAMPLE_RUNS, _SHORTEST_RUN), _LONGEST_RUN)
    if count <= _SAMPLE_RUNS * length:
        return np.arange(count)
    starts = np.linspace(0, count - length, _SAMPLE_RUNS).astype(np.int64)
    return np.asarray((starts[:, None] + np.arange(length)).ravel())
