"""Figures per channel, so that a slice of small values is not lost beside large ones.

Nothing says which axis holds channels, so both the first and the last are taken: one of them does in CHW, in HWC,
in rows of boxes and in YOLO's heads.
"""

import math
from typing import Any

import numpy as np

from xcheck.records.tensors import Array

_LEAST_SAMPLES = 8
_LIVELY_SHARE = 0.2  # of a channel's values that must differ from B's constant for it to count as dead
_MOST_CHANNELS = 2**16


def channel_axes(shape: tuple[int | None, ...]) -> dict[int, int]:
    """The length of each axis that may hold channels, counted from the end."""
    ends = {-len(shape): shape[0], -1: shape[-1]} if shape else {}
    return {axis: size for axis, size in ends.items() if size and 1 < size <= _MOST_CHANNELS}


def _grouped(values: Array, axis: int) -> Array:
    """frames x ... as (anything, channels, anything), without a copy."""
    return values.reshape(-1, values.shape[axis], math.prod(values.shape[values.ndim + axis + 1 :]))


def channel_means(values: Array, axis: int) -> Array:
    """frames x channels"""
    return np.asarray(values.mean(axis=tuple(other for other in range(1, values.ndim) if other != values.ndim + axis)))


def _channel_energy(values: Array, axis: int) -> Array:
    grouped = _grouped(values, axis)
    if grouped.shape[2] > 1:
        return np.asarray(np.einsum("ijk,ijk->j", grouped, grouped))
    # Many rows side by side keep the inner loop long when there are few channels.
    rows = math.gcd(len(grouped), 256) if grouped.shape[1] < 64 else 1
    wide = grouped.reshape(-1, rows * grouped.shape[1])
    return np.asarray(np.einsum("ij,ij->j", wide, wide).reshape(rows, -1).sum(axis=0))


class Channels:
    """Running figures along one axis of one output."""

    def __init__(self, axis: int, size: int, noun: str, visible: float) -> None:
        self.axis, self.noun, self._visible = axis, noun, visible
        self._signal, self._error = np.zeros(size), np.zeros(size)
        # The channels that have held one value in B so far, and for those, what A has done meanwhile.
        self._constant = np.arange(size)
        self._value: Array | None = None
        self._low, self._high, self._unlike = np.full(size, np.inf), np.full(size, -np.inf), np.zeros(size)
        self._samples = 0

    def add(self, a: Array, b: Array, difference: Array) -> None:
        if not a.size:
            return
        self._signal += _channel_energy(a, self.axis)
        self._error += _channel_energy(difference, self.axis)
        if len(self._constant):
            self._follow_constant(_grouped(a, self.axis), _grouped(b, self.axis))

    def dead(self) -> list[int]:
        """The channels that never change in B, while in A they do."""
        if self._samples < _LEAST_SAMPLES:
            return []
        is_lively = (self._high - self._low > self._visible) & (self._unlike >= _LIVELY_SHARE * self._samples)
        return [int(channel) for channel in self._constant if is_lively[channel]]

    def worst(self) -> dict[str, Any] | None:
        """The channel with the lowest ratio of signal to error, if any has both."""
        usable = np.flatnonzero((self._error > 0) & (self._signal > 0))
        if not len(usable):
            return None
        ratios = 10 * np.log10(self._signal[usable] / self._error[usable])
        return {"channel": f"{self.noun} {usable[ratios.argmin()]}", "sqnr_db": float(ratios.min())}

    def _follow_constant(self, a: Array, b: Array) -> None:
        if self._value is None:
            self._value = b[0, :, 0].copy()
        value = self._value[self._constant, None]
        stays = (b[:, self._constant] == value).all(axis=(0, 2))
        self._constant = kept = self._constant[stays]
        self._samples += a.shape[0] * a.shape[2]
        a = a[:, kept]
        self._low[kept] = np.minimum(self._low[kept], a.min(axis=(0, 2)))
        self._high[kept] = np.maximum(self._high[kept], a.max(axis=(0, 2)))
        self._unlike[kept] += (np.abs(a - value[stays]) > self._visible).sum(axis=(0, 2))
