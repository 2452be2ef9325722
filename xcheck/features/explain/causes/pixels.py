"""Causes that move or reorder an input's pixels."""

from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import InputCause, Sample, called, differing, predicting
from xcheck.features.explain.resampling import METHODS, zoomed
from xcheck.features.explain.theory import Family, Input, Site, Step
from xcheck.records.tensors import Array

Turn = Callable[[Array, tuple[int, int]], Array]
# How the port's images look, the turn that does that, and what undoes it.
_KEEPING_SHAPE: dict[str, tuple[Turn, str]] = {
    "mirrored left to right": (lambda x, plane: np.flip(x, plane[1]), "Mirror them back, as front cameras need"),
    "flipped top to bottom": (
        lambda x, plane: np.flip(x, plane[0]),
        "Reverse the rows: BMP files and OpenGL textures start at the bottom",
    ),
    "rotated by 180 degrees": (lambda x, plane: np.flip(x, plane), "Rotate them by 180 degrees"),
}
_SWAPPING_SIDES: dict[str, tuple[Turn, str]] = {
    "rotated 90 degrees counterclockwise": (lambda x, plane: np.rot90(x, 1, plane), "Rotate them clockwise"),
    "rotated 90 degrees clockwise": (lambda x, plane: np.rot90(x, -1, plane), "Rotate them counterclockwise"),
    "transposed": (lambda x, plane: np.swapaxes(x, *plane), "Swap the loops over height and width"),
    "transposed about the other diagonal": (
        lambda x, plane: np.flip(np.swapaxes(x, *plane), plane),
        "Transpose them and rotate them by 180 degrees",
    ),
}
_KEYS = ("fit", "crop", "resize", "pad")
_SMOOTHING = ("bilinear", "nearest", "bicubic", "lanczos", "area")
_CROPS = (1.0, 0.94, 0.875, 0.8, 0.72, 0.64, 0.55)
_NUDGES = (0, -0.015, 0.015, -0.03, 0.03, -0.045, 0.045)
_LEAST_CROP = 0.2


class ChannelOrder(InputCause):
    """BGR for RGB, or any other order, before or after a mean that differs by channel."""

    id = "channel-order"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if tensor.channels not in (3, 4):
            return
        own = ((case.rerun and case.rerun.loading) or {}).get("channels", "rgb").upper()
        for order in list(permutations(range(3)))[:0:-1]:
            yield self._swap(tensor, own, order, of_pixels=True)
        if np.ptp(tensor.gain) or np.ptp(tensor.offset):
            yield self._swap(tensor, own, (2, 1, 0), of_pixels=False)

    def _swap(self, tensor: Input, own: str, order: tuple[int, ...], of_pixels: bool) -> Step:
        theirs = "".join(own[index] for index in order)

        def swap(values: Array) -> Array:
            swapped = np.take(
                tensor.to_bytes(values) if of_pixels else values, [*order, 3][: tensor.channels], tensor.channel_axis
            )
            return tensor.from_bytes(swapped) if of_pixels else swapped

        return self.step(
            Site.PIXELS,
            f"is fed its channels as {theirs}, where the reference is fed {own}",
            "with channels swapped" if theirs == own[::-1] else f"with channels in the order {theirs}",
            f"Feed the port {own}: reorder the channels before the model. OpenCV reads images as BGR, and "
            f"cv2.cvtColor(image, cv2.COLOR_BGR2RGB) swaps them; in xcheck, --preprocess takes channels={own.lower()}.",
            parameters={"order": theirs.lower(), "after_normalization": not of_pixels},
            target=tensor.name,
            is_usual=of_pixels and order == (2, 1, 0),
            feed=tensor.edit(swap),
        )


class Orientation(InputCause):
    """The seven ways to turn or mirror a picture, and the EXIF tag that asks for one."""

    id = "orientation"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_image:
            return
        height, width = (tensor.shape[axis] for axis in tensor.plane)
        for how, (turn, cure) in {**_KEEPING_SHAPE, **(_SWAPPING_SIDES if height == width else {})}.items():
            yield self._turned(tensor, how, turn, cure)
        if case.rerun and case.rerun.loading:
            own = case.rerun.loading["exif"]
            theirs, does = ("apply", "applies") if own == "ignore" else ("ignore", "ignores")
            yield self.step(
                Site.LOADING,
                f"{does} the EXIF orientation of images, and the reference does not",
                f"with exif={theirs}",
                f"Treat the EXIF tag alike on both sides. The reference has exif={own}; cv2.imread applies the tag "
                "unless given IMREAD_IGNORE_ORIENTATION, and Pillow needs ImageOps.exif_transpose.",
                parameters={"exif": theirs},
                reload={"exif": theirs},
            )

    def _turned(self, tensor: Input, how: str, turn: Turn, cure: str) -> Step:
        return self.step(
            Site.PIXELS,
            f"is fed images that are {how}",
            f"with images {how}",
            f"The port's images are {how}. {cure}.",
            parameters={"turn": how},
            target=tensor.name,
            feed=tensor.edit(lambda values: turn(values, tensor.plane)),
        )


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
            Site.LOADING,
            f"fits images to its input with {changed}{f' ({hint})' * bool(hint)}, where the reference has {original}",
            f"with {changed}",
            f"Resize the port's images as the reference does: fit={own['fit']},crop={own['crop']},"
            f"resize={own['resize']}{pillow}.",
            parameters=theirs,
            reload=theirs,
        )

    def _zoomed(self, tensor: Input, crop: float) -> Step:
        return self.step(
            Site.PIXELS,
            f"is fed only the central {crop:.0%} of each side of the reference's input",
            f"with a central crop of {crop}",
            "Crop and resize the port's images as the reference's preprocessing does.",
            parameters={"crop": crop},
            target=tensor.name,
            feed=tensor.edit(lambda values: zoomed(values, tensor.plane, crop)),
        )


def _crop(share: float) -> float:
    return round(float(np.clip(share, _LEAST_CROP, 1.0)), 3)


class WrongLayout(InputCause):
    """The right values in the wrong order in memory, on the way in or on the way out."""

    id = "layout"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        own, other = ("NCHW", "NHWC") if tensor.channel_axis == -3 else ("NHWC", "NCHW")
        for order, is_inverse in _reorderings(tensor.shape[1:]):
            is_usual = tensor.channels > 1 and order == ((1, 2, 0) if own == "NCHW" else (2, 0, 1)) and not is_inverse
            if tensor.is_image and len(order) == 2 and len({tensor.shape[axis] for axis in tensor.plane}) == 1:
                continue  # a square gray image transposed, which is `orientation`
            found = f"{other} data as if it were {own}" if is_usual else _described(order, is_inverse)
            yield self.step(
                Site.MEMORY,
                f"reads {found}",
                "with the input's bytes in that order",
                f"Transpose the port's input to the layout that its model declares ({own} in the reference), and make "
                "it contiguous. A reshape is not enough: np.ascontiguousarray(x.transpose(...)).",
                parameters={"axes": order, "inverse": is_inverse},
                target=tensor.name,
                feed=tensor.edit(lambda x, how=(order, is_inverse): _reordered(x, *how)),  # type: ignore[misc]
            )

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, _ in differing(sample):
            for order, is_inverse in _reorderings(ours.shape[1:]):
                yield self.step(
                    Site.OUTPUT_MEMORY,
                    f"gives {called(name, sample)} as {_described(order, is_inverse)}",
                    "with the output transposed",
                    f"Transpose the port's output {name} back to the reference's order of axes (NCHW against NHWC, "
                    "most often) before using it.",
                    parameters={"axes": order, "inverse": is_inverse},
                    target=name,
                    predict=predicting(name, lambda x, how=(order, is_inverse): _reordered(x, *how)),  # type: ignore[misc]
                )


def _reorderings(shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], bool]]:
    """Orders of the axes that are longer than 1: the first moved last, the last moved first, and all reversed."""
    axes = tuple(range(sum(size > 1 for size in shape)))
    if len(axes) < 2:
        return []
    orders = dict.fromkeys((axes[1:] + axes[:1], axes[-1:] + axes[:-1], axes[::-1]))
    return [(order, is_inverse) for is_inverse in (False, True) for order in orders]


def _reordered(values: Array, order: tuple[int, ...], is_inverse: bool) -> Array:
    """Written in that order and read in the usual one; or the inverse, read as if written in that order."""
    sizes = [size for size in values.shape[1:] if size > 1]
    if len(sizes) != len(order):
        return values
    stored, axes = ([sizes[axis] for axis in order], np.argsort(order)) if is_inverse else (sizes, np.array(order))
    return values.reshape(len(values), *stored).transpose(0, *(axes + 1)).reshape(values.shape)


def _described(order: tuple[int, ...], is_inverse: bool) -> str:
    return f"data whose axes are {'taken to be' if is_inverse else 'stored'} in the order {order}"
