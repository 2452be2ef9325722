"""The best classes of score vectors, and their probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from xcheck.numerics.values import sigmoid
from xcheck.records.experiment import Experiment, Tally
from xcheck.records.frames import NO_CLASS, FrameBatch
from xcheck.records.tensors import Array, TensorSpec, vector_width

# Stored whatever --top-k shows: with fewer, exact counts need the full outputs far more often.
STORED_CLASSES = 16

# A frame's state. Minus infinity is a fault among probabilities, but among logits it is just probability 0.
FINITE, HAS_MINUS_INFINITY, NOT_FINITE = 0, 1, 2
_BLOCK_VALUES = 2**17  # stays in the processor's cache


@dataclass(frozen=True)
class Ranked:
    """Scores stay in their native dtype, since whether they are logits is known only after the last frame."""

    classes: Array  # frames x depth output indices, best first; the lower index wins a tie
    scores: Array
    log_total: Array  # log(sum(exp(score))) over the whole vector, which turns a logit into a probability
    state: Array
    lowest: Array  # of the real values that are finite
    highest: Array


def rank(vectors: Array, spec: TensorSpec, depth: int) -> Ranked:
    step = max(1, _BLOCK_VALUES // vectors.shape[1])
    parts = [_rank_block(vectors[start : start + step], spec, depth) for start in range(0, len(vectors), step)]
    return Ranked(*(np.concatenate(column) for column in zip(*parts)))


def _rank_block(vectors: Array, spec: TensorSpec, depth: int) -> tuple[Array, ...]:
    is_narrow = spec.scale is None and np.can_cast(vectors.dtype, np.float32)
    real = spec.dequantize(vectors, np.float32 if is_narrow else np.float64)
    lowest, highest = real.min(axis=1), real.max(axis=1)
    state = np.where(np.isfinite(highest), np.where(np.isfinite(lowest), FINITE, HAS_MINUS_INFINITY), NOT_FINITE)
    if state.any():
        lowest = np.where(np.isfinite(real), real, np.inf).min(axis=1)
        real = np.where(np.isnan(real), -np.inf, real)
    classes = best_classes(real, depth)
    with np.errstate(all="ignore"):
        log_total = highest + np.log(np.exp(real - highest[:, None]).sum(axis=1, dtype=np.float64))
    index_type = np.int16 if vectors.shape[1] < 2**15 else np.int32
    scores = np.take_along_axis(vectors, classes, axis=1)
    return classes.astype(index_type), scores, log_total, state.astype(np.uint8), lowest, highest


def best_classes(real: Array, depth: int) -> Array:
    """As a stable sort would give them, without sorting whole rows. `real` holds floats and no NaN."""
    frames, width = real.shape
    if width <= 4 * depth:
        return np.argsort(-real, axis=1, kind="stable")[:, :depth]
    cutoff = np.partition(real, width - depth, axis=1)[:, width - depth, None]
    chosen = real >= cutoff
    if np.count_nonzero(chosen) > frames * depth:
        above = real > cutoff
        at_cutoff = chosen & ~above
        room = depth - above.sum(axis=1, keepdims=True)
        chosen = above | (at_cutoff & (at_cutoff.cumsum(axis=1, dtype=np.int32) <= room))
    candidates = (np.flatnonzero(chosen) % width).reshape(frames, depth)
    order = np.argsort(-np.take_along_axis(real, candidates, axis=1), axis=1, kind="stable")
    return np.take_along_axis(candidates, order, axis=1)


def rank_lists(classes: Array, scores: Array | None) -> Ranked:
    """From a source that gives lists of classes instead of whole vectors."""
    classes, frames = classes.astype(np.int32), len(classes)
    listed = classes != NO_CLASS
    real = np.zeros(classes.shape) if scores is None else np.where(listed, scores, 0.0).astype(np.float64)
    state = np.where(np.isfinite(real).all(axis=1) & listed[:, 0], FINITE, NOT_FINITE).astype(np.uint8)
    if scores is not None:
        order = np.lexsort((classes, -real, ~listed), axis=1)
        classes, real, listed = (np.take_along_axis(values, order, axis=1) for values in (classes, real, listed))
    lowest, highest = np.where(listed, real, np.inf).min(axis=1), np.where(listed, real, -np.inf).max(axis=1)
    return Ranked(classes, real, np.full(frames, np.nan), state, lowest, highest)


def to_probabilities(real: Array, log_total: Array, width: int | None) -> Array:
    """Softmax of some of each frame's logits, or the sigmoid of a single one."""
    with np.errstate(all="ignore"):
        return np.asarray(sigmoid(real) if width == 1 else np.exp(real - log_total[:, None]))


def hits(classes: Array, usable: Array, labels: Array, offset: int) -> tuple[Array, Array]:
    """Whether each frame's label is its first class, and among its first five."""
    counts = usable & (labels != NO_CLASS)
    matches = np.ascontiguousarray(classes[:, :5].T) == np.where(counts, labels, 0) + offset
    return matches[0] & counts, matches.any(axis=0) & counts


def counted_hits(tally: Tally, experiment: Experiment, columns: Mapping[str, Array], labels: Array) -> Tally:
    """With the hits of some more frames, from the columns that are stored of them."""
    ranking, usable = experiment.ranking, columns["state"] != NOT_FINITE
    top1, top5 = hits(columns["classes"], usable, labels, experiment.class_offset)
    as_logit = np.zeros(0)
    if ranking and ranking.width == 1 and ranking.output:
        real = experiment.output(ranking.output).dequantize(columns["scores"])
        top1, as_logit = (hits((real > middle) * 1, usable, labels, 0)[0] for middle in (0.5, 0))
    return replace(
        tally,
        labeled=tally.labeled + int(np.count_nonzero(labels != NO_CLASS)),
        top1_hits=tally.top1_hits + int(top1.sum()),
        top5_hits=tally.top5_hits + int(top5.sum()),
        logit_hits=tally.logit_hits + int(as_logit.sum()),
    )


def decides_a_class(experiment: Experiment) -> bool:
    """A single score is class 1 above a probability of 0.5. An error, above 1 and never below 0, has no such limit."""
    is_logit = experiment.scores_declared or (experiment.tally.lowest_score or 0) < 0
    return not (experiment.ranking and experiment.ranking.width == 1) or experiment.scores != "logits" or is_logit


def score_output(batch: FrameBatch, is_classifier: bool, like: Experiment | None) -> tuple[str | None, int | None]:
    """The output that holds class scores, or a class id, and its width. Only a classifier has one among several."""
    if batch.classes is not None or (len(batch.outputs) > 1 and not is_classifier):
        return None, None
    widths = {
        name: vector_width(frames[0].shape)
        for name, frames in batch.outputs.items()
        if len({frame.shape for frame in frames}) == 1
    }
    vectors = [name for name, width in widths.items() if width]
    if not vectors:
        return None, None
    known = like.ranking if like else None
    wanted = (known.output, known.width) if known else (None, None)
    name = max(vectors, key=lambda name: (name == wanted[0], widths[name] == wanted[1], widths[name] != 1))
    return name, widths[name]
