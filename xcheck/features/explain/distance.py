"""The distance between predicted and observed outputs, and how much of it is noise."""

from dataclasses import dataclass

import numpy as np

from xcheck.numerics.values import are_probabilities, flat, looks_quantized, resolution, spaced
from xcheck.records.tensors import Array, Tensors

EXACT = 1e-4  # float32 arithmetic in another order
ROUNDING = 0.01  # float16 arithmetic
QUANTIZATION = 0.15  # sound 8-bit models
ROUGH_QUANTIZATION = 0.35  # 8-bit models that lose some accuracy
DECISIVE = 0.25  # a share of the error so small that it needs no statistics
FEWEST_TO_CLEAR = 8  # frames; on fewer, a fault may move an 8-bit port no more than its noise does
CONVINCING_T, SUGGESTIVE_T = 4.0, 2.5  # paired t statistics
WORST = 10.0  # the error of a frame that is not finite, or has another size
_MOST_ELEMENTS = 8192
_LEAST_UNIT = 0.1
_LOWEST_PROBABILITY = 1e-6
_LINEAR_WEIGHT = 4.0  # a logarithm alone would hardly tell 0.5 from 1
_UNLIKE = 10.0  # slices whose ranges are this many times apart are judged apart


def noise_limit(is_quantized: bool) -> float:
    return ROUGH_QUANTIZATION if is_quantized else ROUNDING


def beats(ours: Array, theirs: Array, share: float = 0.9, least_t: float = CONVINCING_T) -> bool:
    """Whether our errors are at most `share` of theirs on the same frames, and that by more than chance."""
    if not len(ours) or theirs.mean() <= EXACT or ours.mean() > share * theirs.mean():
        return False
    gains = theirs - ours
    if ours.mean() <= DECISIVE * theirs.mean() and (ours.mean() <= ROUNDING or np.sum(gains > 0) >= 6):
        return True
    return len(gains) >= 8 and bool(gains.mean() * np.sqrt(len(gains)) >= least_t * gains.std(ddof=1))


def outliers(errors: Array, is_quantized: bool = False) -> Array:
    """Which frames are so much worse than the rest that noise does not account for them."""
    return np.asarray(errors > max(10 * float(np.quantile(errors, 0.75)), 1.0 if is_quantized else 2 * ROUNDING))


def tolerance(errors: Array, is_quantized: bool) -> float:
    """The error up to which a frame counts as reproduced, given the errors of a theory that holds."""
    least, most = (QUANTIZATION, 1.5 * ROUGH_QUANTIZATION) if is_quantized else (ROUNDING, DECISIVE)
    return float(np.clip(2.5 * np.median(errors), least, most))


@dataclass(frozen=True)
class Form:
    """How much of the outputs the two records hold. A list is held as a vector, filled with its last score."""

    is_classifier: bool = False
    reference_is_list: bool = False
    port_is_list: bool = False
    ranks: int = 0  # above 0 where a side holds only this many class ids per frame, and no scores


class Distance:
    """Made from some frames of what is expected and what was observed; then measures any frames."""

    def __init__(self, expected: Tensors, observed: Tensors, form: Form) -> None:
        self.fits = all(flat(expected[name]).shape == flat(observed[name]).shape for name in expected)
        kind = _RankGauge if form.ranks else _Gauge
        self._gauges = {name: kind(expected[name], observed[name], form) for name in expected if self.fits}
        self.is_quantized = any(gauge.is_quantized for gauge in self._gauges.values())
        self._unit = 1.0
        if self.fits and (form.ranks or form.port_is_list or form.reference_is_list):
            # A list hides most differences, between unrelated frames too.
            self._unit = float(np.clip(self.errors(_others(expected), observed).mean(), _LEAST_UNIT, 1.0))
        # How much each side's frames differ from one another, on the same scale.
        self.own_variety = float(np.mean(self.errors(_others(expected), expected)))
        self.variety = float(np.mean(self.errors(_others(observed), observed)))

    def residuals(self, predicted: Tensors, observed: Tensors) -> Array:
        """A row per frame, whose length is that frame's error."""
        if not self.fits or any(flat(predicted[name]).shape != flat(observed[name]).shape for name in observed):
            return np.full((len(next(iter(observed.values()))), 1), WORST)
        parts = [gauge.residuals(predicted[name], observed[name]) for name, gauge in self._gauges.items()]
        rows = np.concatenate(parts, axis=1) / float(np.sqrt(len(parts)) * self._unit)
        return np.asarray(np.maximum(np.fmin(rows, WORST), -WORST))  # fmin turns NaN into WORST

    def errors(self, predicted: Tensors, observed: Tensors) -> Array:
        return np.asarray(np.minimum(np.linalg.norm(self.residuals(predicted, observed), axis=1), WORST))

    def features(self, outputs: Tensors) -> Array:
        """A row per frame, in the space where errors are measured."""
        parts = [gauge.features(outputs[name]) for name, gauge in self._gauges.items()]
        return np.asarray(np.nan_to_num(np.concatenate(parts, axis=1), nan=0, posinf=0, neginf=0))


class _Gauge:
    """One output. Probabilities are compared as logarithms, down to the resolution that they were stored with."""

    def __init__(self, expected: Array, observed: Array, form: Form) -> None:
        self._form, size = form, flat(expected).shape[1]
        self._kept: Array | slice = slice(None)
        if size > _MOST_ELEMENTS and not form.is_classifier:
            self._kept = np.sort(np.random.default_rng(0).choice(size, _MOST_ELEMENTS, replace=False))
        step = max(resolution(expected), resolution(observed))
        self.is_quantized = looks_quantized(observed) or looks_quantized(expected)
        self._is_log = form.is_classifier and are_probabilities(expected)
        self._floor = min(max(step, _LOWEST_PROBABILITY), 0.01)
        rows = [self._embed(flat(values)[:, self._kept]) for values in (expected, observed)]
        spread = max(_spread(rows[0]), _spread(rows[1])) or 1.0
        shares = np.ones(size) if form.is_classifier or _is_distribution(expected) else _slice_shares(expected)
        self._scale = (spread * shares[self._kept]).astype(np.float32)
        # Rounding to the grid is no error, unless the grid is too coarse for what it holds.
        typical = self._floor if self._is_log else 0.1 * self._scale / np.sqrt(len(self._scale))
        self._slack = np.minimum(0.5 * step, typical)

    def residuals(self, predicted: Array, observed: Array) -> Array:
        ours, theirs = flat(predicted)[:, self._kept], flat(observed)[:, self._kept]
        for is_list, values in ((self._form.port_is_list, theirs), (self._form.reference_is_list, ours)):
            if is_list:  # all that is known of a class outside a list is that it is below the last one
                bound = values.min(axis=1, keepdims=True)
                ours, theirs = np.maximum(ours, bound), np.maximum(theirs, bound)
        alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        ours = ours + np.clip(theirs - ours, -self._slack, self._slack)
        return np.where(alike, 0, self._embed(theirs) - self._embed(ours)) / self._scale

    def features(self, values: Array) -> Array:
        return np.asarray(self._embed(flat(values)[:, self._kept]) / self._scale)

    def _embed(self, rows: Array) -> Array:
        return np.log(np.maximum(rows, 0) + self._floor) + _LINEAR_WEIGHT * rows if self._is_log else rows


class _RankGauge:
    """Class ids without scores: how far the prediction is from ranking the port's classes as the port does."""

    is_quantized = True  # class ids cannot show that it is not

    def __init__(self, expected: Array, observed: Array, form: Form) -> None:
        self._depth = form.ranks
        self._weights = 1 / np.arange(1, self._depth + 1)
        self._is_log = are_probabilities(expected)
        self._scale = 1.0
        unrelated = self.residuals(expected, np.roll(flat(expected), flat(expected).shape[1] // 2, axis=1))
        self._scale = float(np.nanmean(np.linalg.norm(unrelated, axis=1))) or 1.0

    def residuals(self, predicted: Array, observed: Array) -> Array:
        scores = np.log(np.maximum(flat(predicted), 0) + 1e-4) if self._is_log else flat(predicted)
        classes = np.argsort(-flat(observed), axis=1, kind="stable")[:, : self._depth]
        ordered = -np.sort(-scores, axis=1)
        regret = np.abs(ordered[:, : self._depth] - np.take_along_axis(scores, classes, axis=1))
        reach = ordered[:, :1] - ordered[:, -1:]
        share = np.where(reach > 0, regret / reach, 1.0) + 0 * flat(observed)[:, :1]  # keeps a NaN
        return np.asarray(np.sqrt(share) * self._weights / self._scale)

    def features(self, values: Array) -> Array:
        return np.asarray(flat(values) == flat(values).max(axis=1, keepdims=True), np.float32)


def _others(outputs: Tensors) -> Tensors:
    return {name: np.roll(values, len(values) // 2, axis=0) for name, values in outputs.items()}


def _spread(rows: Array) -> float:
    """The typical distance between two frames. Frames that are all alike fall back on their own range."""
    known = np.isfinite(rows)
    rows = np.where(known, rows, 0)[known.mean(axis=1) >= 0.5].astype(np.float64)
    if not rows.size:
        return 0.0
    between = np.sqrt(2) * np.linalg.norm(rows - rows.mean(axis=0), axis=1).mean()
    within = np.linalg.norm(rows - rows.mean() if rows.shape[1] > 1 else rows, axis=1).mean()
    return float(max(between, (0.25 if len(rows) > 3 else 1.0) * within))


def _is_distribution(values: Array) -> bool:
    """Rare classes have small probabilities, but are no other kind of value."""
    return are_probabilities(values) and bool(np.allclose(flat(values).sum(axis=1), 1, atol=0.05))


def _slice_shares(values: Array) -> Array:
    """Each element's range as a share of the whole, where slices are unlike, as boxes and scores are."""
    sample = np.nan_to_num(spaced(values, 16), nan=0, posinf=0, neginf=0).astype(np.float64)
    shares, widest = np.ones(values.shape[1:]), _UNLIKE
    for axis in range(1, values.ndim):
        sizes = np.sqrt(np.square(sample).mean(axis=tuple(set(range(values.ndim)) - {axis}), keepdims=True))[0]
        ordered = np.sort(sizes[sizes > 0])
        gaps = ordered[1:] / ordered[:-1]
        if gaps.size and gaps.max() > widest and np.mean(sizes <= ordered[gaps.argmax()]) >= 0.02:
            widest, small = gaps.max(), (sizes > 0) & (sizes <= ordered[gaps.argmax()])
            share = np.sqrt(np.square(sizes[small]).mean() / np.square(sizes).mean())
            shares = np.broadcast_to(np.where(small, max(share, 1e-4), 1.0), values.shape[1:])
    return shares.ravel()
