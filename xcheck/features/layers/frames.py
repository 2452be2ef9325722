"""Chooses the few frames on which layers are compared."""

import math

import numpy as np

from xcheck.features.layers.sources import Source
from xcheck.judging.pair import Pair
from xcheck.numerics.values import spaced
from xcheck.records.errors import InputError
from xcheck.records.tensors import Array
from xcheck.tasks.judge import sample_of

_FRAMES, _FEWEST_FRAMES = 8, 2
_CAPTURE_BYTES = 400 * 2**20  # of one side, by default


def fitting_frames(pair: Pair, a: Source, b: Source, count: int | None) -> Array:
    """Places in the join: frames of one shape, that fill whole batches of both models."""
    size = max(a.frame_bytes(), b.frame_bytes(), 1)
    chosen = _telling_frames(pair, count or max(_FEWEST_FRAMES, min(_FRAMES, _CAPTURE_BYTES // size)))
    shapes = [(a.frame_shapes(int(i)), b.frame_shapes(int(j))) for i, j in zip(*pair.join.only(chosen))]
    alike = chosen[[shape == shapes[0] for shape in shapes]]
    batch = math.lcm(a.batch, b.batch)
    return np.resize(alike, math.ceil(len(alike) / batch) * batch)


def _telling_frames(pair: Pair, count: int) -> Array:
    """By turns, a frame whose outputs differ most and one of an even spread: some faults show on few frames."""
    spread = spaced(np.arange(len(pair)), count)
    scanned = np.union1d(sample_of(pair.b, len(pair)), spread)
    try:
        measured = pair.only(scanned).measure()
    except InputError:  # a dump need not hold the outputs that the task reads
        return spread
    worst = np.concatenate([measured.worst(count), np.argsort(-np.nan_to_num(measured.distance), kind="stable")])
    by_turns = np.column_stack([scanned[worst[: len(spread)]], np.concatenate([spread[1::2], spread[::2]])])
    return np.array(list(dict.fromkeys(by_turns.ravel().tolist()))[:count])
