"""What a frame's scores add up to. Only of a distribution do the best few classes tell all."""

import numpy as np

from xcheck.checks.classification.class_lists import has_probabilities, score_spec
from xcheck.checks.judge import Side
from xcheck.checks.scanning import sample_of
from xcheck.records.frames import NO_CLASS
from xcheck.records.tensors import Array

ROUNDING, GROSS = 0.05, 0.25  # how far from 1 a total may be
_MOST_ROUNDED_UP = 0.25


def sums_to_one(side: Side, positions: Array, slack: float = ROUNDING) -> Array:
    """Per frame. True of logits, which go through softmax, and of whatever has no total to go by."""
    experiment, ranking = side.experiment, side.experiment.ranking
    if not ranking or ranking.width == 1 or not has_probabilities(experiment) or experiment.scores == "logits":
        return np.ones(len(positions), bool)
    spec = score_spec(experiment)
    listed = spec.dequantize(side.column("scores", positions))
    if ranking.width is None:
        return np.asarray(np.where(side.column("classes", positions) == NO_CLASS, 0, listed).sum(axis=1) <= 1 + slack)
    unlisted = ranking.width - listed.shape[1]
    with np.errstate(all="ignore"):
        # The stored sum of exp(p) gives the unlisted scores' sum, since exp(p) is about 1 + p for those small ones.
        rest = np.exp(side.column("log_total", positions)) - np.exp(listed).sum(axis=1) - unlisted
    total = listed.sum(axis=1) + (rest if unlisted else 0)
    rounding = ranking.width * ((spec.scale or 0) + spec.print_error)
    return np.asarray(~((total < 1 - slack - rounding) | (total > 1 + slack + min(rounding, _MOST_ROUNDED_UP))))


def is_distribution(side: Side) -> bool:
    return bool(sums_to_one(side, sample_of(side, len(side))).mean() > 0.5)
