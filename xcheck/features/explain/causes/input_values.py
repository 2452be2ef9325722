"""Causes that change an input's values."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import InputCause, Sample, called, differing, listed, predicting
from xcheck.features.explain.theory import Family, Input, Scaling, Site, Step
from xcheck.numerics.values import finite, flat
from xcheck.records.tensors import Array

_MEAN = np.array([123.675, 116.28, 103.53])  # ImageNet's, in RGB order
_STD = np.array([58.395, 57.12, 57.375])
# Besides the presets: steps of theirs that are often left out, or applied to the wrong range.
_SLIPS: dict[str, Scaling] = {
    "pixel - 128": (np.array(1.0), np.array(-128.0)),
    "pixel / 255 - 0.5": (np.array(1 / 255), np.array(-0.5)),
    "pixel - ImageNet's mean": (np.array(1.0), -_MEAN),
    "torchvision's mean and std without / 255": (255 / _STD, -_MEAN / _STD),
}
_GAINS = (1 / 255, 0.25, 0.5, 2.0, 4.0, 255.0)
_CONTRASTS = (0.55, 1.7)  # about the data's mean
_MARKED = 0.25  # standard deviations
_SHIFTS = (-2.0, -0.7, 0.7, 2.0)  # in standard deviations
_WRAPS: dict[str, Callable[[Array], Array]] = {
    "uint8 and int8 bytes for one another, which moves every value by 128": lambda x: np.where(x > 127.5, -128, 128),
    "uint8 bytes as int8, so that the upper half of the range wraps around": lambda x: np.where(x > 127.5, -256, 0),
    "int8 bytes as uint8, so that the lower half of the range wraps around": lambda x: np.where(x > 127.5, 0, 256),
}
_PERCENTILES = ((0, 95), (0, 80), (0, 55), (5, 100), (20, 100), (45, 100), (3, 97), (12, 88), (25, 70))
_STRIDE = 6  # percentiles
_WIDEN = "Calibrate it again on data that covers the whole range"


class Normalization(InputCause):
    """Another mean, scale or range: the usual ones first, then any, then one per channel."""

    id = "normalization"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_numeric or case.rerun is None:
            return
        named = {**case.rerun.presets, **_SLIPS} if tensor.is_pixels else {}
        if tensor.is_pixels:
            named["inverted"] = -tensor.gain, 255 * tensor.gain + tensor.offset
        if case.rerun.port_scaling:
            named["as recorded"] = case.rerun.port_scaling
        scalings = [(name, *scaling) for name, scaling in named.items()]
        scalings += [("", tensor.gain * gain, tensor.offset * gain) for gain in _GAINS]
        scalings += [("", tensor.gain, tensor.offset + tensor.spread * shift) for shift in _SHIFTS]
        scalings += [("", tensor.gain * gain, tensor.offset * gain) for gain in (0.7, 1.4) if not tensor.is_pixels]
        scalings += [("", tensor.gain * by, tensor.offset * by + tensor.mean * (1 - by)) for by in _CONTRASTS]
        casts = [*np.eye(3), *-np.eye(3)] if tensor.channels == 3 else []
        scalings += [("", tensor.gain, tensor.offset + 0.6 * tensor.spread * cast) for cast in casts]
        scalings += [("the bytes as they are", np.array(1.0), np.array(low)) for low in (0.0, -128.0)]
        seen = [(tensor.gain, tensor.offset)]
        for name, gain, offset in scalings:
            is_new = not any(np.allclose(gain, g, 1e-3, 0) and np.allclose(offset, o, 1e-3) for g, o in seen)
            if {gain.size, offset.size} <= {1, tensor.channels} and is_new:
                seen.append((gain, offset))
                # Whether an 8-bit port clips its input decides everything for a preset; a fit tries both later.
                for is_requantized in dict.fromkeys((case.looks_quantized, case.looks_quantized and not name)):
                    yield self._scaled(tensor, gain, offset, name, is_requantized)

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        tensor = next(tensor for tensor in case.inputs if tensor.name == step.target)
        gain, offset = np.array(step.parameters["gain"]), np.array(step.parameters["offset"])
        is_requantized = step.parameters["requantized"]
        yield self._family(tensor, (gain, offset), is_requantized, 1)
        if case.looks_quantized:
            yield Family.among([self._scaled(tensor, gain, offset, "", not is_requantized, step.is_fitted)])
        if tensor.channels > 1:
            yield self._family(tensor, (gain, offset), is_requantized, tensor.channels)
        # A dull answer is fairly near to everything, so the best start may be in the wrong valley.
        afresh = self._family(tensor, (tensor.gain, tensor.offset), case.looks_quantized, tensor.channels)
        yield dataclasses.replace(afresh, is_last_resort=True)

    def _family(self, tensor: Input, start: Scaling, is_requantized: bool, count: int) -> Family:
        """Contrast about the data's center, and brightness: unlike gain and offset, these barely interact."""
        (gain, offset), center = start, float(np.mean(tensor.to_bytes(np.array(tensor.mean, np.float32))))

        def make(point: Array) -> Step:
            contrast, brightness = point.reshape(2, -1)
            new_gain = gain * np.exp(contrast)
            new_offset = offset + gain * (center + tensor.byte_spread * brightness) - new_gain * center
            return self._scaled(tensor, new_gain, new_offset, "", is_requantized, is_fitted=True)

        return Family(make, [0.0] * 2 * count, [0.12] * count + [0.2] * count)

    def _scaled(
        self, tensor: Input, gain: Array, offset: Array, name: str, is_requantized: bool, is_fitted: bool = False
    ) -> Step:
        def change(values: Array) -> Array:
            scaled = tensor.to_bytes(values) * tensor.per_channel(gain) + tensor.per_channel(offset)
            return tensor.as_quantized(scaled) if is_requantized else scaled

        if tensor.is_pixels:
            theirs, own = _formula(gain, offset), _formula(tensor.gain, tensor.offset)
            what = f"scales its input as {'about ' * is_fitted}{theirs}{f' ({name})' * bool(name)}, not as {own}"
            spec = f"raw,mean={listed(-tensor.offset / tensor.gain)},std={listed(1 / tensor.gain)}"
            fix = f"Scale the port's input as the reference does: {own}. In xcheck that is --preprocess {spec}."
        else:
            ratio = gain / tensor.gain
            theirs = f"x * {listed(ratio)} + {listed(offset - ratio * tensor.offset)}"
            what = f"is fed {'about ' * is_fitted}{theirs}, where the reference is fed x"
            fix = f"Remove the scaling {theirs} from the port's input, or check its quantization scale and zero point."
        return self.step(
            Site.VALUES,
            what,
            "with the input scaled that way",
            fix,
            parameters={"gain": gain.tolist(), "offset": offset.tolist(), "requantized": is_requantized},
            target=tensor.name,
            is_fitted=is_fitted,
            is_marked=is_fitted and _distance(tensor, gain, offset) > _MARKED,
            feed=tensor.edit(change),
        )


def _distance(tensor: Input, gain: Array, offset: Array) -> float:
    """How far that scaling moves a typical value, in the data's standard deviations."""
    ratio = gain / tensor.gain
    shift = (ratio * (tensor.mean - tensor.offset) + offset - tensor.mean) / (tensor.spread or 1.0)
    return float(np.sqrt(np.mean(np.square(ratio - 1) + np.square(shift))))


def _formula(gain: Array, offset: Array) -> str:
    mean, std = listed(np.round(-offset / gain, 2)), listed(1 / gain)
    centered = "pixel" if mean == "0" else f"(pixel - {mean})".replace("- -", "+ " if ":" not in mean else "- -")
    return centered.strip("()") if std == "1" else f"{centered} / {std}"


class InputDtype(InputCause):
    """Bytes read with the wrong sign."""

    id = "input-dtype"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_numeric:
            return
        for how, wrap in _WRAPS.items():
            yield self._wrapped(tensor, how, wrap, is_clipped=False)
        if case.looks_quantized:
            how, wrap = list(_WRAPS.items())[1]
            yield self._wrapped(tensor, how, wrap, is_clipped=True)

    def _wrapped(self, tensor: Input, how: str, wrap: Callable[[Array], Array], is_clipped: bool) -> Step:
        def change(values: Array) -> Array:
            levels = tensor.to_bytes(values)
            wrapped = tensor.from_bytes(levels + wrap(levels).astype(np.float32))
            return tensor.as_quantized(wrapped) if is_clipped else wrapped

        return self.step(
            Site.BYTES,
            f"takes {how}",
            "with that wrap-around",
            "Convert the port's input rather than casting it: q = round(value / scale) + zero_point, in the input's "
            "own type. From uint8 pixels to int8 that is pixel - 128. In C and Java, read pixels as unsigned (& 0xFF).",
            parameters={"wrap": how.split(",")[0], "requantized": is_clipped},
            target=tensor.name,
            feed=tensor.edit(change),
        )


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
            Site.RANGE,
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
            Site.OUTPUT_RANGE,
            f"loses a slice of {called(name, sample)}: {len(indices):,} of {lost.size:,} entries along axis "
            f"{axis - 1}, from index {indices[0]}, are pinned",
            "with that slice pinned",
            f"Unlike values, such as boxes and scores, share one quantization range in {name}. Give them outputs of "
            "their own, bring them to one range before they are joined, or keep the last ops in float.",
            parameters={"axis": axis - 1, "first": indices[0], "count": len(indices)},
            target=name,
            predict=predicting(name, flatten),
        )
