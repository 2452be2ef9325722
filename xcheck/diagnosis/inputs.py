"""What a hypothesis needs to know about one input of the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xcheck.records.tensors import Array, Tensors

Scaling = tuple[Array, Array]  # gain and offset, one number each or one per channel


@dataclass(frozen=True, eq=False)
class Input:
    """Values are `gain * byte + offset`, where a byte, 0 to 255, is a pixel or a level of quantized data."""

    name: str
    shape: tuple[int, ...]  # of one frame's tensor, with its batch axis
    channel_axis: int | None  # -1 or -3 for an image with such an axis
    is_image: bool
    gain: Array
    offset: Array
    low: float  # of the values seen
    high: float
    mean: float
    spread: float  # their standard deviation
    percentiles: Array  # 0 to 100
    is_pixels: bool = True  # false for a picture of something else, such as a spectrogram
    is_numeric: bool = True  # false for token ids and masks, which no arithmetic fault applies to
    is_resized: bool = False  # some image file has another size
    is_reshaped: bool = False  # or even another aspect ratio

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    @property
    def plane(self) -> tuple[int, int]:
        """The axes of height and width."""
        return (-3, -2) if self.channel_axis == -1 else (-2, -1)

    @property
    def byte_spread(self) -> float:
        return self.spread / float(np.mean(self.gain))

    def per_channel(self, numbers: Array) -> Array:
        """The numbers, shaped to broadcast over the tensor."""
        numbers = np.asarray(numbers, np.float32)
        return numbers.reshape(-1, 1, 1) if self.channel_axis == -3 and numbers.size > 1 else numbers

    def to_bytes(self, values: Array) -> Array:
        return np.asarray((values - self.per_channel(self.offset)) / self.per_channel(self.gain))

    def from_bytes(self, levels: Array) -> Array:
        return np.asarray(levels * self.per_channel(self.gain) + self.per_channel(self.offset))

    def as_quantized(self, values: Array) -> Array:
        """What an 8-bit input that was calibrated on the reference's data would make of the values."""
        low, high = min(float(self.offset.min()), 0), max(float((255 * self.gain + self.offset).max()), 0)
        step = (high - low) / 255
        return np.asarray(np.rint(np.clip(values, low, high) / step) * step)

    def edit(self, change: Callable[[Array], Array]) -> Callable[[Tensors], Tensors]:
        """A change to this input, as a change to all of a frame's inputs."""
        return lambda feeds: {**feeds, self.name: change(feeds[self.name])}
