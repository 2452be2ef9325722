from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause, Sample
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.outputs import called, differing, predicting
from xcheck.diagnosis.theory import Family, Stage, Step
from xcheck.diagnosis.values import finite, flat
from xcheck.records.tensors import Array

_PERCENTILES = ((0, 95), (0, 80), (0, 55), (5, 100), (20, 100), (45, 100), (3, 97), (12, 88), (25, 70))
_STRIDE = 6  # percentiles
_WIDEN = "Calibrate it again on data that covers the whole range"


class Clipping(InputCause):
    """A quantization range that is too narrow for an input or an output, or too wide for a slice of an output."""

    id = "clipping"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if tensor.is_numeric and tensor.low < tensor.high:
            ranges = [tensor.percentiles[list(ends)].tolist() for ends in _PERCENTILES]
            ranges += [[0, tensor.high]] * (tensor.low < 0 < tensor.high) + [[tensor.low, 1]] * (
                tensor.low < 1 < tensor.high
            )
            yield from (self._input(tensor, low, high) for low, high in ranges if low < high)

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        tensor = next(tensor for tensor in case.inputs if tensor.name == step.target)
        start = np.array([step.parameters["low"], step.parameters["high"]])
        places = np.searchsorted(tensor.percentiles, start) + np.array([_STRIDE, -_STRIDE])
        strides = np.abs(tensor.percentiles[places.clip(0, 100)] - start).clip(0.01 * tensor.spread) * [1, -1]
        yield Family(lambda at: self._input(tensor, at[0], at[1]), start.tolist(), strides.tolist())

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, theirs in differing(sample) if not case.form.ranks else ():
            known = finite(theirs)
            if known.size and (flat(theirs) != flat(theirs)[0]).any():
                yield from self._pinned(name, sample, ours, known)
            if not case.form.is_classifier and ours.shape[1:] == case.reference[name].shape[1:]:
                yield from self._flattened(name, sample, ours, theirs)

    def _input(self, tensor: Input, low: float, high: float) -> Step:
        ends = (np.float32(low if low > tensor.low else -np.inf), np.float32(high if high < tensor.high else np.inf))
        low, high = max(low, tensor.low), min(high, tensor.high)
        return self.step(
            Stage.RANGE,
            f"clips its input to about {low:.3g}..{high:.3g}, and the data spans {tensor.low:.3g}..{tensor.high:.3g}",
            "with the input clipped to that range",
            f"The quantization range of the port's input is too narrow. {_WIDEN}, with the reference's preprocessing.",
            parameters={"low": float(low), "high": float(high)},
            target=tensor.name,
            is_fitted=True,
            feed=tensor.edit(lambda values: np.clip(values, *ends)),
        )

    def _pinned(self, name: str, sample: Sample, ours: Array, known: Array) -> Iterator[Step]:
        """Values pile up at an end of the port's range, and the reference goes beyond it."""
        low, high = float(known.min()), float(known.max())
        margin = 0.02 * (high - low)
        is_low, is_high = (
            (np.sum(known == low) >= 3 and np.nanmin(ours) < low - margin),
            (np.sum(known == high) >= 3 and np.nanmax(ours) > high + margin),
        )
        ends = (low if is_low else -np.inf, high if is_high else np.inf)
        if is_low or is_high:
            yield self.step(
                Stage.OUTPUT_RANGE,
                f"clips {called(name, sample)} to {low:.3g}..{high:.3g}, and the reference's spans "
                f"{np.nanmin(ours):.3g}..{np.nanmax(ours):.3g}",
                "with the output clipped to that range",
                f"The quantization range of the port's output {name} is too narrow. {_WIDEN}, or keep it in float.",
                parameters={"low": low, "high": high},
                target=name,
                predict=predicting(name, lambda values: np.clip(values, *ends)),
            )

    def _flattened(self, name: str, sample: Sample, ours: Array, theirs: Array) -> Iterator[Step]:
        """A slice of small values that shares a scale with large ones, so that one or two levels hold all of it."""
        levels = np.unique(finite(theirs.ravel()[: 2**18]))
        step = float(np.diff(levels).min()) if len(levels) > 1 else 0.0
        for axis in range(1, ours.ndim):
            others = tuple(set(range(ours.ndim)) - {axis})
            width, own_width = (np.ptp(values, axis=others, keepdims=True) for values in (theirs, ours))
            lost = ((width == 0) & (own_width > 0)) | (
                (width <= 2.01 * step) & (own_width < 2 * step) & (own_width > 0)
            )
            if lost.any() and not lost.all():
                yield self._coarse(name, sample, lost, theirs.min(axis=others, keepdims=True), width > 0, step, axis)

    def _coarse(
        self, name: str, sample: Sample, lost: Array, low: Array, varies: Array, step: float, axis: int
    ) -> Step:
        def flatten(values: Array) -> Array:
            return np.where(lost, np.where(varies, low + np.rint((values - low) / step) * step, low), values)

        indices = np.flatnonzero(lost).tolist()
        return self.step(
            Stage.OUTPUT_RANGE,
            f"loses a slice of {called(name, sample)}: {len(indices):,} of {lost.size:,} entries along axis "
            f"{axis - 1}, from index {indices[0]}, are pinned",
            "with that slice pinned",
            f"Unlike values, such as boxes and scores, share one quantization range in {name}. Give them outputs of "
            "their own, bring them to one range before they are joined, or keep the last ops in float.",
            parameters={"axis": axis - 1, "first": indices[0], "count": len(indices)},
            target=name,
            predict=predicting(name, flatten),
        )
