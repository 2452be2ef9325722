"""Quantization ranges that do not suit their values."""

from collections.abc import Iterator

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import (
    InputCause,
    Sample,
    called,
    differing,
    predicting,
)
from xcheck.features.explain.rules import LIMITS
from xcheck.features.explain.theory import Family, Input, Site, Step
from xcheck.graphs.kinds import CONVERT
from xcheck.numerics.values import finite, flat
from xcheck.records.tensors import Array

_PERCENTILES = ((0, 95), (0, 80), (0, 55), (5, 100), (20, 100), (45, 100), (3, 97), (12, 88), (25, 70))
_STRIDE = 6  # percentiles
_WIDEN = "Calibrate it again on data that covers the whole range"
_USUAL_RANGES = ((0, np.inf), (-np.inf, 1), (0, 1), (-1, 1))
_FEWEST_LEVELS = 16  # that scores from 0 to 1 need


class Clipping(InputCause):
    """A quantization range that is too narrow for an input or an output, or too wide for a slice of an output."""

    id = "clipping"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if tensor.is_numeric and tensor.low < tensor.high:
            ranges = [tensor.percentiles[list(ends)].tolist() for ends in _PERCENTILES]
            yield from (self._input(tensor, low, high) for low, high in ranges if low < high)
            usual = dict.fromkeys(((max(low, tensor.low), min(high, tensor.high)) for low, high in _USUAL_RANGES))
            for low, high in usual:
                if low < high and (low, high) != (tensor.low, tensor.high):
                    yield self._input(tensor, low, high, is_fitted=False)

    def on_model(self, case: Case) -> Iterator[Step]:
        """Behind a decoder, a slice that is lost shows only in the boxes that are missing."""
        if case.a.runner and case.a.runner.pipeline.postprocess and case.form.content == "boxes":
            for name in case.a.runner.raw[0]:
                grid = max(float(np.ptp(np.append(finite(raw[name]), 0))) for raw in case.a.runner.raw) / 255
                if grid * _FEWEST_LEVELS > 1:
                    yield self._shared_scale(name, grid)

    def recorded(self, case: Case) -> Iterator[Step]:
        made = case.b.experiment.provenance
        for tensor, spec in zip(case.inputs, made.inputs) if made.model and made.input_loss else ():
            ends = spec.real_range()
            if ends and made.input_loss and made.input_loss.clipped > LIMITS.least_share:
                yield self._input(tensor, *ends, is_fitted=False)
        for step in self.on_model(case):
            if (grid := _output_grid(case, step.target)) * _FEWEST_LEVELS > 1:
                yield self._shared_scale(step.target, grid)

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        if "scale" in step.parameters:
            grids = step.parameters["scale"] * np.geomspace(1 / 2, 2, 13)
            yield Family.among([self._shared_scale(step.target, grid) for grid in grids.tolist()])
            return
        tensor = case.input(step.target)
        start = np.array([step.parameters["low"], step.parameters["high"]])
        places = np.searchsorted(tensor.percentiles, start) + np.array([_STRIDE, -_STRIDE])
        strides = np.abs(tensor.percentiles[places.clip(0, 100)] - start).clip(tensor.spread / 100) * [1, -1]
        yield Family(lambda at: self._input(tensor, at[0], at[1]), start.tolist(), strides.tolist())

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, theirs in differing(sample) if case.form.holds_magnitudes else ():
            known = finite(theirs)
            if known.size and (flat(theirs) != flat(theirs)[0]).any():
                yield from self._pinned(name, sample, ours, known)
            if not case.form.is_classifier and ours.shape[1:] == case.reference[name].shape[1:]:
                yield from self._flattened(name, sample, ours, theirs)

    def _shared_scale(self, name: str, grid: float) -> Step:
        return self.step(
            Site.DECODER,
            f"holds boxes and scores under one scale in {name}, whose steps of about {grid:.2g} leave no score intact",
            "with that output rounded to such steps",
            _split_advice(name),
            parameters={"scale": grid},
            target=name,
            decode=lambda raw: raw | {name: np.rint(raw[name] / grid) * grid},
        )

    def _input(self, tensor: Input, low: float, high: float, is_fitted: bool = True) -> Step:
        ends = (np.float32(low if low > tensor.low else -np.inf), np.float32(high if high < tensor.high else np.inf))
        low, high = max(low, tensor.low), min(high, tensor.high)
        return self.step(
            Site.RANGE,
            f"clips its input to about {low:.3g}..{high:.3g}, and the data spans {tensor.low:.3g}..{tensor.high:.3g}",
            "with the input clipped to that range",
            f"The quantization range of the port's input is too narrow. {_WIDEN}, with the reference's preprocessing.",
            parameters={"low": float(low), "high": float(high)},
            target=tensor.name,
            is_fitted=is_fitted,
            feed=tensor.edit(lambda values: np.clip(values, *ends)),
        )

    def _pinned(self, name: str, sample: Sample, ours: Array, known: Array) -> Iterator[Step]:
        """Values pile up at an end of the port's range, and the reference goes beyond it."""
        low, high = float(known.min()), float(known.max())
        margin = (high - low) / 255
        is_low, is_high = (
            (np.sum(known == low) > 2 and np.nanmin(ours) < low - margin),
            (np.sum(known == high) > 2 and np.nanmax(ours) > high + margin),
        )
        ends = (low if is_low else -np.inf, high if is_high else np.inf)
        if (is_low or is_high) and np.any((low < ours) & (ours < high)):
            yield self.step(
                Site.OUTPUT_RANGE,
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
            lost = ((width == 0) & (own_width > 0)) | ((width < 3 * step) & (own_width < 2 * step) & (own_width > 0))
            if lost.any() and not lost.all():
                yield self._coarse(name, sample, lost, theirs.min(axis=others, keepdims=True), width > 0, step, axis)

    def _coarse(
        self, name: str, sample: Sample, lost: Array, low: Array, varies: Array, step: float, axis: int
    ) -> Step:
        def flatten(values: Array) -> Array:
            return np.where(lost, np.where(varies, low + np.rint((values - low) / step) * step, low), values)

        indices = np.flatnonzero(lost).tolist()
        return self.step(
            Site.OUTPUT_RANGE,
            f"loses a slice of {called(name, sample)}: {len(indices):,} of {lost.size:,} entries along axis "
            f"{axis - 1}, from index {indices[0]}, are pinned",
            "with that slice pinned",
            _split_advice(name),
            parameters={"axis": axis - 1, "first": indices[0], "count": len(indices)},
            target=name,
            predict=predicting(name, flatten),
        )


def _split_advice(name: str) -> str:
    return (
        f"Unlike values, such as boxes and scores, share one quantization range in {name}. Give them outputs of "
        "their own, bring them to one range before they are joined, or keep the last ops in float."
    )


def _output_grid(case: Case, name: str) -> float:
    """The scale of the port's only output, or its output of that name, before any dequantization. Else 0."""
    specs, graph = case.b.experiment.model_outputs, case.b.runner.graph if case.b.runner else None
    spec = next((spec for spec in specs if spec.name == name or len(specs) == 1), None)
    maker = graph.producers.get(spec.name) if graph and spec else None
    grid = graph.tensors[maker.inputs[0]].quantization if graph and maker and maker.kind == CONVERT else None
    return float(grid.scale.max()) if grid else (spec and spec.scale) or 0.0
