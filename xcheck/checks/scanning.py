"""A look over all of one side's frames, for a judge that must learn what its outputs hold."""

from collections.abc import Iterator

import numpy as np

from xcheck.checks.judge import BLOCK_BYTES, Side
from xcheck.records.tensors import Array


def position_blocks(side: Side) -> Iterator[Array]:
    frames, step = side.experiment.frames, side.frames_within(BLOCK_BYTES)
    return (np.arange(start, min(start + step, frames)) for start in range(0, frames, step))
