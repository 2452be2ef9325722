from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.resampling import METHODS, zoomed
from xcheck.diagnosis.theory import Family, Stage, Step

_KEYS = ("fit", "crop", "resize", "pad")
_SMOOTHING = ("bilinear", "nearest", "bicubic", "lanczos", "area")
_CROPS = (1.0, 0.94, 0.875, 0.8, 0.72, 0.64, 0.55)
_NUDGES = (0, -0.015, 0.015, -0.03, 0.03, -0.045, 0.045)
_LEAST_CROP = 0.2


class Resize(InputCause):
    """Another interpolation, crop or letterbox. Without the image files, only a tighter crop can be tried."""

    id = "resize"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_pixels or case.rerun is None:
            return
        if case.rerun.loading is None:
            yield from (self._zoomed(tensor, crop) for crop in _CROPS[1:])
            return
        own = {key: case.rerun.loading[key] for key in _KEYS}
        changes: list[Mapping[str, Any]] = [{"crop": crop} for crop in _CROPS]
        if case.rerun.port_loading:
            changes.append({key: case.rerun.port_loading[key] for key in _KEYS})
        if tensor.is_resized:
            changes += [{"resize": method} for method in (*_SMOOTHING, *METHODS)]
        if tensor.is_reshaped:
            changes += [{"fit": fit, "crop": crop} for fit in ("crop", "stretch") for crop in (1.0, 0.875, own["crop"])]
            changes += [{"fit": "letterbox", "crop": 1.0, "pad": pad} for pad in (0, 114, 255)]
            changes += [{"fit": "letterbox"}, {"fit": "stretch", "crop": 1.0, "resize": "plain-bilinear"}]
        yield from (self._loaded(own, {**own, **change}) for change in changes if {**own, **change} != own)

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        tensor = next(tensor for tensor in case.inputs if tensor.is_image)
        if not step.reload or not case.rerun or not case.rerun.loading:
            yield Family(lambda at: self._zoomed(tensor, _crop(at[0])), [step.parameters["crop"]], [0.03])
            return
        own, theirs = {key: case.rerun.loading[key] for key in _KEYS}, dict(step.reload)
        methods = (*_SMOOTHING, *METHODS)
        # A crop moves in whole pixels, so the error is rough: a grid comes before the fit.
        yield Family.among([self._loaded(own, {**theirs, "crop": _crop(theirs["crop"] + nudge)}) for nudge in _NUDGES])
        yield Family(lambda at: self._loaded(own, {**theirs, "crop": _crop(at[0])}), [theirs["crop"]], [-0.006])
        yield Family.among([self._loaded(own, {**theirs, "resize": method}) for method in methods])
        if theirs["fit"] == "letterbox":
            yield Family(
                lambda at: self._loaded(own, {**theirs, "pad": int(np.clip(at[0], 0, 255))}), [theirs["pad"]], [-14]
            )

    def _loaded(self, own: Mapping[str, Any], theirs: Mapping[str, Any]) -> Step:
        keys = [key for key in _KEYS if own[key] != theirs[key]] or ["crop"]
        changed, original = (",".join(f"{key}={side[key]}" for key in keys) for side in (theirs, own))
        hint = METHODS.get(theirs["resize"])
        pillow = ", with Pillow's antialiased filter" if own["resize"] in _SMOOTHING else ""
        return self.step(
            Stage.LOADING,
            f"fits images to its input with {changed}{f' ({hint})' * bool(hint)}, where the reference has {original}",
            f"with {changed}",
            f"Resize the port's images as the reference does: fit={own['fit']},crop={own['crop']},"
            f"resize={own['resize']}{pillow}.",
            parameters=theirs,
            reload=theirs,
        )

    def _zoomed(self, tensor: Input, crop: float) -> Step:
        return self.step(
            Stage.PIXELS,
            f"is fed only the central {crop:.0%} of each side of the reference's input",
            f"with a central crop of {crop}",
            "Crop and resize the port's images as the reference's preprocessing does.",
            parameters={"crop": crop},
            target=tensor.name,
            feed=tensor.edit(lambda values: zoomed(values, tensor.plane, crop)),
        )


def _crop(share: float) -> float:
    return round(float(np.clip(share, _LEAST_CROP, 1.0)), 3)
