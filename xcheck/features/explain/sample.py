"""Which frames `explain` reads: all of a small experiment, and of a large one a few runs, some where it is worst."""

from dataclasses import dataclass

import numpy as np

from xcheck.judging.pair import Pair
from xcheck.records.tensors import Array
from xcheck.tasks import holds
from xcheck.tasks.judge import Frames
from xcheck.tasks.ranking import NOT_FINITE

_MOST_FRAMES, _FEWEST_FRAMES = 1024, 16
_SAMPLE_BYTES = 16 * 2**20
_SCAN_BYTES = 256 * 2**20
_RUNS = 8
_WORST_FRAMES = 32
_BLOCK = 2**15


@dataclass(frozen=True)
class Selection:
    """Positions of the same frames in A and in B, in B's order."""

    in_a: Array
    in_b: Array
    common: int
    scanned: int  # frames that were looked at, however briefly


def select_frames(pair: Pair) -> Selection:
    a, b = pair.a, pair.b
    in_a, in_b = pair.join.only(np.argsort(pair.join.in_b))
    size = max(_FEWEST_FRAMES, min(_MOST_FRAMES, *(side.frames_within(_SAMPLE_BYTES) for side in (a, b))))
    if len(in_b) <= size:
        return Selection(in_a, in_b, len(in_b), len(in_b))
    length = size // (_RUNS + 2)
    starts = np.linspace(0, len(in_b) - length, _RUNS).astype(int).tolist()
    scanned, gaps, repeats = _scan(a, b, in_a, in_b)
    worst = scanned[np.argsort(-gaps, kind="stable")[: min(_WORST_FRAMES, length)]]
    for turn in (_last_change(gaps), _longest_run(repeats)):
        starts.append(int(np.clip(scanned[turn] - length // 2, 0, len(in_b) - length)))
    chosen = np.unique(np.concatenate([worst, *(np.arange(start, start + length) for start in starts)]))
    return Selection(in_a[chosen], in_b[chosen], len(in_b), len(np.union1d(scanned, chosen)))


def _scan(a: Frames, b: Frames, in_a: Array, in_b: Array) -> tuple[Array, Array, Array]:
    """Which frames were scanned, a rough measure of how far apart each is, and whether B repeats the one before."""
    is_ranked = all(side.experiment.ranking and holds(side.experiment.task, "classes") for side in (a, b))
    block = _BLOCK if is_ranked else min(side.frames_within(_SAMPLE_BYTES) for side in (a, b))
    blocks = np.array_split(np.arange(len(in_b)), -(-len(in_b) // block))
    most = len(blocks) if is_ranked else max(_SCAN_BYTES // _SAMPLE_BYTES, len(blocks) * (block >= 4096))
    blocks = [blocks[index] for index in np.unique(np.linspace(0, len(blocks) - 1, most).astype(int))]
    sketch = _best_class if is_ranked else _sums
    ours, theirs = (np.concatenate([sketch(side, at[rows]) for rows in blocks]) for side, at in ((a, in_a), (b, in_b)))
    with np.errstate(all="ignore"):
        if is_ranked:
            gaps = (ours[:, 0] != theirs[:, 0]) * (1 + np.abs(ours[:, 1])) + np.abs(ours[:, 1] - theirs[:, 1])
        else:
            gaps = np.abs(ours - theirs).sum(axis=1)
    gaps = np.where(np.isfinite(ours).all(axis=1), np.nan_to_num(gaps, nan=np.inf, posinf=np.inf), 0)
    repeats = np.r_[False, (theirs[1:] == theirs[:-1]).all(axis=1)]
    return np.concatenate(blocks), gaps, repeats


def _best_class(side: Frames, positions: Array) -> Array:
    ranking = side.experiment.ranking
    classes = side.column("classes", positions)[:, 0].astype(np.float32) - side.experiment.class_offset
    scores = np.zeros(len(positions), np.float32)
    if ranking and ranking.has_scores:
        scores = side.column("scores", positions)[:, 0]
        scores = side.experiment.output(ranking.output).dequantize(scores, np.float32) if ranking.output else scores
    return np.stack([classes, np.where(side.column("state", positions) == NOT_FINITE, np.nan, scores)], axis=1)


def _sums(side: Frames, positions: Array) -> Array:
    """Two weighted sums of each frame's outputs, which nearly any change moves."""
    sums = np.zeros((len(positions), 2))
    for spec in side.experiment.outputs if side.experiment.has_outputs else ():
        frames = side.output(spec.name, positions)
        groups = (
            [frames.reshape(len(frames), -1)] if isinstance(frames, np.ndarray) else [f.reshape(1, -1) for f in frames]
        )
        with np.errstate(all="ignore"):
            sums += np.concatenate([spec.dequantize(rows) @ _weights(rows.shape[1]) for rows in groups])
    return sums


def _weights(size: int) -> Array:
    return np.cos(np.outer(np.arange(1, size + 1), [1.0, 2.7]))


def _last_change(gaps: Array) -> int:
    """Where the gaps rise most for good: the start of a fault that sets in late."""
    ranks = np.minimum(gaps, np.quantile(gaps[np.isfinite(gaps)], 0.9999) if np.isfinite(gaps).any() else 1)
    return int(np.argmin(np.cumsum(ranks - ranks.mean())))


def _longest_run(repeats: Array) -> int:
    starts = np.flatnonzero(~repeats)
    return int(starts[np.argmax(np.diff(np.r_[starts, len(repeats)]))])
