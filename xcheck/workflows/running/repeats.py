"""Whether a model gave the same outputs in every pass of `run --repeat`."""

import numpy as np

from xcheck.records.experiment import Experiment
from xcheck.records.frames import FrameBatch
from xcheck.store.repo import Repo


def count_unstable(store: Repo, experiment: Experiment) -> int:
    """The number of frames whose outputs differ by as little as one bit between repeats."""
    first, *others = (store.reader(experiment, repeat) for repeat in range(experiment.repeats))
    unstable = 0
    for positions in first.blocks():
        expected = _frame_bytes(first.batch(positions))
        changed = [[a != b for a, b in zip(expected, _frame_bytes(other.batch(positions)))] for other in others]
        unstable += int(np.any(changed, axis=0).sum())
    return unstable


def _frame_bytes(batch: FrameBatch) -> list[bytes]:
    stacks = [values for values in (*batch.outputs.values(), batch.classes, batch.scores) if values is not None]
    return [b"".join(values[frame].tobytes() for values in stacks) for frame in range(len(batch))]
