"""Causes that mix up the colors of an image."""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import (
    InputCause,
)
from xcheck.features.explain.theory import Family, Input, Site, Step
from xcheck.records.tensors import Array

# The shares of red and of blue in the luma.
_STANDARDS = {"BT.601": (0.299, 0.114), "BT.709": (0.2126, 0.0722)}
_LIMITED_GAINS, _LIMITED_BLACK = np.array([219, 224, 224]) / 255, np.array([16, 0, 0])


class ChannelOrder(InputCause):
    """BGR for RGB, or any other order, before or after a mean that differs by channel."""

    id = "channel-order"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if tensor.channels not in (3, 4):
            return
        own = _channels(case)
        for order in list(permutations(range(3)))[:0:-1]:
            yield self._swap(tensor, own, order, of_pixels=True)
        if np.ptp(tensor.gain) or np.ptp(tensor.offset):
            yield self._swap(tensor, own, (2, 1, 0), of_pixels=False)

    def recorded(self, case: Case) -> Iterator[Step]:
        if (both := case.preprocessing) and len({side.normalization.channels for side in both}) > 1:
            for tensor in case.inputs:
                if tensor.channels in (3, 4):
                    yield self._swap(tensor, _channels(case), (2, 1, 0), of_pixels=True)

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


def _channels(case: Case) -> str:
    return str(case.loading.get("channels", "rgb")).upper()


class _Yuv(NamedTuple):
    standard: str = "BT.601"
    is_limited: bool = False
    order: tuple[int, ...] = (0, 1, 2)

    @property
    def matrix(self) -> Array:
        red, blue = _STANDARDS[self.standard]
        luma = np.array([red, 1 - red - blue, blue])
        rows = np.array([luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)])
        return np.asarray((rows * _LIMITED_GAINS[:, None] if self.is_limited else rows)[list(self.order)], np.float32)

    @property
    def black(self) -> Array:
        return np.asarray(_LIMITED_BLACK * self.is_limited, np.float32)


# How an image was encoded, and how it is decoded.
_MISREADINGS = {
    "limited-range YUV (16 to 235) as full-range": (_Yuv(is_limited=True), _Yuv()),
    "full-range YUV as limited-range (16 to 235)": (_Yuv(), _Yuv(is_limited=True)),
    "BT.709 YUV with the matrix of BT.601": (_Yuv("BT.709"), _Yuv()),
    "BT.601 YUV with the matrix of BT.709": (_Yuv(), _Yuv("BT.709")),
    "YUV with U and V swapped, as NV21 for NV12": (_Yuv(), _Yuv(order=(0, 2, 1))),
}
_ROUNDINGS = ("RGB", "YUV and RGB", "nothing")


class Color(InputCause):
    """YUV that is decoded otherwise than it was encoded."""

    id = "color"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if tensor.channels == 3 and tensor.is_pixels:
            yield from (self._misread(case, tensor, how, _ROUNDINGS[0]) for how in _MISREADINGS)

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        tensor, how = case.input(step.target), step.parameters["reading"]
        yield Family.among([self._misread(case, tensor, how, rounded) for rounded in _ROUNDINGS])

    def _misread(self, case: Case, tensor: Input, how: str, rounded: str) -> Step:
        (written, read), order = _MISREADINGS[how], -1 if _channels(case) == "BGR" else 1

        def change(values: Array) -> Array:
            axis = tensor.channel_axis or -1
            yuv = np.moveaxis(tensor.to_bytes(values), axis, -1)[..., ::order] @ written.matrix.T + written.black
            rgb = ((np.rint(yuv) if "YUV" in rounded else yuv) - read.black) @ np.linalg.inv(read.matrix).T
            rgb = np.rint(rgb).clip(0, 255) if "RGB" in rounded else rgb
            return tensor.from_bytes(np.moveaxis(rgb[..., ::order], -1, axis))

        return self.step(
            Site.PIXELS,
            f"decodes {how}",
            "with colors decoded that way",
            "Convert YUV to RGB with the range, the matrix and the order of planes that its source declares.",
            parameters={"reading": how, "rounded": rounded},
            target=tensor.name,
            feed=tensor.edit(change),
        )
