"""Distances between two classifiers' scores, for judging against a yardstick. They need only the stored lists."""

import numpy as np

from xcheck.numerics.precision import relative_precision
from xcheck.records.experiment import Experiment
from xcheck.records.frames import NO_CLASS
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array
from xcheck.tasks.classification.class_lists import ClassLists, has_probabilities, score_spec
from xcheck.tasks.judge import NoiseBlock

SCORES, FIRST_CLASS, EVERY_SCORE = "scores", "first class", "every score"
_CHANGED_CLASS_FLOOR = 0.002


def measure(a: ClassLists, b: ClassLists) -> dict[str, NoiseBlock]:
    """Total variation is the typical distance. On Hellinger's, noise hardly grows when a frame is unsure, so a
    garbage frame stands out from it.
    """
    finite = a.is_finite & b.is_finite
    noise = {FIRST_CLASS: NoiseBlock(np.where(finite, a.classes[:, 0] != b.classes[:, 0], np.nan))}
    if not (a.has_probabilities and b.has_probabilities):
        return noise
    classes, in_a, in_b = _aligned(a, b, finite)
    if a.width == 1:  # a single probability stands for two classes
        in_a, in_b = np.hstack([in_a, 1 - in_a[:, :1]]), np.hstack([in_b, 1 - in_b[:, :1]])
    difference = in_b - in_a
    variation = np.abs(difference).sum(axis=1) / 2
    hellinger = np.sqrt(np.square(np.sqrt(in_b.clip(0)) - np.sqrt(in_a.clip(0))).sum(axis=1) / 2)
    moments = None
    if a.width:
        slots = (classes.astype(np.int64) + a.offset).ravel()
        known = (slots >= 0) & (slots < a.width)
        signed = difference[:, : classes.shape[1]].ravel()[known]
        moments = np.array([np.bincount(slots[known], w, a.width) for w in (signed, np.abs(signed), signed**2)])
    return noise | {
        SCORES: NoiseBlock(np.where(finite, variation, np.nan), np.where(finite, hellinger, np.nan), moments)
    }


def measure_every_score(a: ClassLists, b: ClassLists) -> dict[str, NoiseBlock]:
    """For scores that are no distribution, of which the lists leave out as much as they hold."""
    rows, finite = np.arange(len(a.is_finite)), a.is_finite & b.is_finite
    mean, largest, moments = np.empty(len(rows)), np.empty(len(rows)), []
    for (part, in_a), (_, in_b) in zip(a.every_score(rows), b.every_score(rows)):
        difference = np.where(finite[part, None], in_b - in_a, 0)
        size = np.abs(difference)
        mean[part], largest[part] = size.mean(axis=1), size.max(axis=1)
        moments.append([values.sum(axis=0) for values in (difference, size, size**2)])
    unknown = np.where(finite, 0, np.nan)
    return {EVERY_SCORE: NoiseBlock(mean + unknown, largest + unknown, np.sum(moments, axis=0))}


def _aligned(a: ClassLists, b: ClassLists, finite: Array) -> tuple[Array, Array, Array]:
    """Both sides' scores for each class in either list. One that a list lacks is put as near as its bound allows."""
    rows = np.arange(len(finite))
    only_in_b = ~(b.classes[:, :, None] == a.classes[:, None, :]).any(axis=2)
    classes = np.hstack([a.classes, np.where(only_in_b, b.classes, NO_CLASS)])
    in_a = np.hstack([a.scores, b.scores.clip(*a.bounds(rows, b.classes))])
    in_b = np.hstack([a.scores.clip(*b.bounds(rows, a.classes)), b.scores])
    counts = (classes != NO_CLASS) & finite[:, None]
    return classes, np.where(counts, in_a, 0.0), np.where(counts, in_b, 0.0)


def scales(a: Experiment, b: Experiment) -> dict[str, Scale]:
    found = {FIRST_CLASS: Scale("share of changed first classes", _CHANGED_CLASS_FLOOR, last_resort=True)}
    if not (has_probabilities(a) and has_probabilities(b)):
        return found
    spec, printed = score_spec(a), score_spec(b)
    rounding = relative_precision(spec) + printed.relative_print_error
    step = (spec.scale or 0.0) + 2 * printed.print_error
    if a.scores == "logits":
        floor, extreme_floor = rounding + step / 4, 5 * rounding + step / 2
    else:
        floor, extreme_floor = rounding + step, 5 * rounding + (2 * step) ** 0.5
    width = a.ranking.width if a.ranking else None
    slices = (("class", -a.class_offset, width),) if width else ()
    scale = Scale(
        "total variation", floor, extreme_floor, floor / 2, 1.0, slices=slices, extreme_measure="a Hellinger distance"
    )
    size = min(1.0, a.tally.highest_score or 1.0)
    floor = rounding * size / 10 + step / 2
    slices = (("class", 0, width or 0),)
    every = Scale("error of a score", floor, rounding * size + step, floor, 1.0, False, slices, "an error")
    return found | {SCORES: scale, EVERY_SCORE: every}
