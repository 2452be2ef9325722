"""How far a prediction is from the port's outputs: 0 is a match, and 1 is as far as an unrelated frame."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from xcheck.features.explain.rules import LIMITS
from xcheck.numerics.values import are_probabilities, finite, flat, resolution, spaced
from xcheck.records.tensors import Array, Tensors

WORST = 3.0  # the error of a frame that is not finite, or has another size
_MOST_ELEMENTS = 4096
_LEAST_UNIT = 0.1
_LOWEST_PROBABILITY, _COARSEST_PROBABILITY = 1e-6, 0.01
_LINEAR_WEIGHT = 4.0  # a logarithm alone would hardly tell 0.5 from 1
_BOX_WAVES, _BOX_SHARPNESS = 128, 8.0  # boxes an eighth of the picture apart are unlike
_UNLIKE = 10.0  # slices whose ranges are this many times apart are judged apart


@dataclass(frozen=True)
class Form:
    """How much of the outputs the two records hold. A list is held as a vector, filled with its last score."""

    content: Literal["classes", "boxes", "map", "values"] = "values"  # a map holds a class id for each pixel
    reference_is_list: bool = False
    port_is_list: bool = False
    ranks: int = 0  # above 0 where a side holds only this many class ids per frame, and no scores

    @property
    def is_classifier(self) -> bool:
        return self.content == "classes"

    @property
    def holds_magnitudes(self) -> bool:
        """Whether arithmetic on all the values of an output means anything."""
        return self.content in ("classes", "values") and not self.ranks


class Distance:
    """Made from some frames of what is expected and what was observed; then measures any frames."""

    def __init__(self, expected: Tensors, observed: Tensors, form: Form) -> None:
        self._form = form
        corners = [np.abs(finite(rows[..., :4])) for rows in expected.values() if form.content == "boxes"]
        self._extent = max((float(values.max(initial=0)) for values in corners), default=0) or 1.0
        self.fits = all(flat(expected[name]).shape == flat(observed[name]).shape for name in expected)
        kind, ours, theirs = _RankGauge if form.ranks else _Gauge, self._embedded(expected), self._embedded(observed)
        self._gauges = {name: kind(ours[name], theirs[name], form) for name in ours if self.fits}
        self._unit = 1.0
        if self.fits and (form.ranks or form.port_is_list or form.reference_is_list):
            # A list hides most differences, between unrelated frames too.
            self._unit = float(np.clip(self.errors(_others(expected), observed).mean(), _LEAST_UNIT, 1.0))

    def residuals(self, predicted: Tensors, observed: Tensors) -> Array:
        """A row per frame, whose length is that frame's error."""
        if not self.fits or any(flat(predicted[name]).shape != flat(observed[name]).shape for name in observed):
            return np.full((len(next(iter(observed.values()))), 1), WORST)
        predicted, observed = self._embedded(predicted), self._embedded(observed)
        rows = self._joined([gauge.residuals(predicted[name], observed[name]) for name, gauge in self._gauges.items()])
        return np.asarray(np.maximum(np.fmin(rows, WORST), -WORST))  # fmin turns NaN into WORST

    def errors(self, predicted: Tensors, observed: Tensors) -> Array:
        return _lengths(self.residuals(predicted, observed))

    def pattern_errors(self, predicted: Tensors, observed: Tensors) -> Array:
        """The errors once the prediction has the bias and the loss of contrast that suit it best over these frames."""
        residuals = self.residuals(predicted, observed)
        is_known = _lengths(residuals) < WORST
        if self._form.ranks or np.count_nonzero(is_known) < 2:
            return _lengths(residuals)
        rest, contrast = (
            rows[is_known] - rows[is_known].mean(axis=0) for rows in (residuals, self.features(predicted))
        )
        # No contrast at all is the limit: a prediction is not turned upside down.
        slope = max(float(np.vdot(rest, contrast) / (np.vdot(contrast, contrast) or 1)), -1)
        residuals[is_known] = rest - min(slope, 0) * contrast
        return _lengths(residuals)

    def features(self, outputs: Tensors) -> Array:
        """A row per frame, in the space where errors are measured."""
        outputs = self._embedded(outputs)
        rows = self._joined([gauge.features(outputs[name]) for name, gauge in self._gauges.items()])
        return np.asarray(np.nan_to_num(rows, nan=0, posinf=0, neginf=0))

    def _embedded(self, outputs: Tensors) -> Tensors:
        if self._form.content == "boxes":
            return {name: _box_features(rows, self._extent) for name, rows in outputs.items()}
        if self._form.content == "map":
            return {name: _waves(spaced(flat(ids).T, _MOST_ELEMENTS // 2).T) for name, ids in outputs.items()}
        return outputs

    def _joined(self, parts: list[Array]) -> Array:
        """Each output counts alike."""
        return np.asarray(np.concatenate(parts, axis=1) / float(np.sqrt(len(parts)) * self._unit))


def _waves(ids: Array) -> Array:
    """Class ids as points on a circle, where a class's neighbors are as far from it as any other."""
    angles = np.square(ids, dtype=np.float64) + ids
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1), np.float32)


def _box_features(rows: Array, extent: float) -> Array:
    """A vector per frame that is near another where the two sets of boxes are alike, in whatever order.

    Each box adds waves of its corners, weighted by its score. Every second wave depends on its class as well.
    """
    rng = np.random.default_rng(0)
    pitch = rng.normal(0, _BOX_SHARPNESS / extent, (4, _BOX_WAVES))
    by_class = rng.uniform(0, 2 * np.pi, _BOX_WAVES) * (np.arange(_BOX_WAVES) % 2)
    features = np.zeros((len(rows), _BOX_WAVES))
    frames, places = np.nonzero(rows[..., 4])
    boxes = rows[frames, places].astype(np.float64)
    np.add.at(
        features, frames, boxes[:, 4:5] * np.cos(boxes[:, :4] @ pitch + boxes[:, 5:] * by_class + np.arange(_BOX_WAVES))
    )
    return features.astype(np.float32)


def _lengths(rows: Array) -> Array:
    return np.asarray(np.minimum(np.linalg.norm(rows, axis=1), WORST))


class _Gauge:
    """One output. Probabilities are compared as logarithms, down to the resolution that they were stored with."""

    def __init__(self, expected: Array, observed: Array, form: Form) -> None:
        self._form, size = form, flat(expected).shape[1]
        self._kept: Array | slice = slice(None)
        if size > _MOST_ELEMENTS and not form.is_classifier:
            self._kept = np.sort(np.random.default_rng(0).choice(size, _MOST_ELEMENTS, replace=False))
        step = max(resolution(expected), resolution(observed)) if form.holds_magnitudes else 0.0
        self._is_log = form.is_classifier and are_probabilities(expected)
        self._floor = min(max(step, _LOWEST_PROBABILITY), _COARSEST_PROBABILITY)
        rows = [self._embed(flat(values)[:, self._kept]) for values in (expected, observed)]
        spread = max(_spread(rows[0]), _spread(rows[1])) or 1.0
        is_uniform = form.content != "values" or are_probabilities(expected)
        shares = np.ones(size) if is_uniform else _slice_shares(expected)
        self._scale = (spread * shares[self._kept]).astype(np.float32)
        # Rounding to the grid is no error, unless the grid is too coarse for what it holds.
        typical = self._floor if self._is_log else _LEAST_UNIT * self._scale / np.sqrt(len(self._scale))
        self._slack = np.minimum(step / 2, typical)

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

    def __init__(self, expected: Array, observed: Array, form: Form) -> None:
        self._depth = form.ranks
        self._weights = 1 / np.arange(1, self._depth + 1)
        self._is_log = are_probabilities(expected)
        self._scale = 1.0
        unrelated = self.residuals(expected, np.roll(flat(expected), flat(expected).shape[1] // 2, axis=1))
        self._scale = float(np.nanmean(np.linalg.norm(unrelated, axis=1))) or 1.0

    def residuals(self, predicted: Array, observed: Array) -> Array:
        scores = np.log(np.maximum(flat(predicted), 0) + _LOWEST_PROBABILITY) if self._is_log else flat(predicted)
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
    rows = np.where(known, rows, 0)[known.mean(axis=1) * 2 >= 1].astype(np.float64)
    if not rows.size:
        return 0.0
    between = np.sqrt(2) * np.linalg.norm(rows - rows.mean(axis=0), axis=1).mean()
    within = np.linalg.norm(rows - rows.mean() if rows.shape[1] > 1 else rows, axis=1).mean()
    return float(max(between, within / min(len(rows), LIMITS.fewest_frames)))


def _slice_shares(values: Array) -> Array:
    """Each element's range as a share of the whole, where slices are unlike, as boxes and scores are."""
    sample = np.nan_to_num(values, nan=0, posinf=0, neginf=0).astype(np.float64)
    shares, widest = np.ones(values.shape[1:]), _UNLIKE
    for axis in range(1, values.ndim):
        sizes = np.sqrt(np.square(sample).mean(axis=tuple(set(range(values.ndim)) - {axis}), keepdims=True))[0]
        ordered = np.sort(sizes[sizes > 0])
        gaps = ordered[1:] / ordered[:-1]
        if gaps.size and gaps.max() > widest and np.mean(sizes <= ordered[gaps.argmax()]) >= 1 - LIMITS.decisive_share:
            widest, small = gaps.max(), (sizes > 0) & (sizes <= ordered[gaps.argmax()])
            share = np.sqrt(np.square(sizes[small]).mean() / np.square(sizes).mean())
            shares = np.broadcast_to(np.where(small, max(share, LIMITS.exact), 1.0), values.shape[1:])
    return shares.ravel()
