from collections.abc import Iterator
from itertools import permutations

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.theory import Stage, Step
from xcheck.records.tensors import Array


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
            Stage.PIXELS,
            f"is fed its channels as {theirs}, where the reference is fed {own}",
            "with channels swapped" if theirs == own[::-1] else f"with channels in the order {theirs}",
            f"Feed the port {own}: reorder the channels before the model. OpenCV reads images as BGR, and "
            f"cv2.cvtColor(image, cv2.COLOR_BGR2RGB) swaps them; in xcheck, --preprocess takes channels={own.lower()}.",
            parameters={"order": theirs.lower(), "after_normalization": not of_pixels},
            target=tensor.name,
            is_usual=of_pixels and order == (2, 1, 0),
            feed=tensor.edit(swap),
        )
