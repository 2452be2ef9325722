import dataclasses
from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause
from xcheck.diagnosis.inputs import Input, Scaling
from xcheck.diagnosis.outputs import listed
from xcheck.diagnosis.theory import Family, Stage, Step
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
            Stage.VALUES,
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
