"""One output of A against its partner in B, element by element."""

import math
from typing import Any, NamedTuple

import numpy as np

from xcheck.numerics.precision import relative_precision
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array, TensorSpec, format_shape
from xcheck.tasks.judge import NoiseBlock
from xcheck.tasks.pairing import without_leading_ones
from xcheck.tasks.tensor.channels import Channels, channel_axes, channel_means
from xcheck.tasks.tensor.tolerances import Tolerance


class Errors(NamedTuple):
    """Per frame."""

    exceeds: Array
    nonfinite: Array
    largest: Array
    rms: Array


class OutputErrors:
    """Takes native frames of equal shape, stacked, and keeps running totals of the finite ones."""

    def __init__(self, a: TensorSpec, b: TensorSpec, tolerance: Tolerance, visible: float) -> None:
        """A channel that varies by less than `visible` counts as constant."""
        self.a, self.b, self.tolerance = a, b, tolerance
        is_narrow = all(spec.scale is None and np.can_cast(spec.dtype, np.float32) for spec in (a, b))
        self._dtype = np.float32 if is_narrow else np.float64
        shape = without_leading_ones(a.shape)
        self._rank = len(shape)
        self._channels = [
            Channels(axis, size, "element" if len(shape) == 1 else f"axis {len(shape) + axis}, index", visible)
            for axis, size in channel_axes(shape).items()
        ]
        self._sums = dict.fromkeys(("count", "difference", "size", "aa", "dd", "ad"), 0.0)
        self._largest = self._peak = 0.0
        self._moments = np.zeros((3, sum(channel_axes(shape).values()) or 1))

    def real(self, a: Array, b: Array, kept: Array | None, dtype: type | None = None) -> tuple[Array, Array]:
        """Both as real values of one shape. Masked elements become 0 on both sides."""
        frame_shape = without_leading_ones(a.shape[1:])
        shape = (len(a), *(1,) * (self._rank - len(frame_shape)), *frame_shape)
        real_a, real_b = self.a.dequantize(a, dtype or self._dtype), self.b.dequantize(b, dtype or self._dtype)
        if kept is not None:
            real_a, real_b = np.where(kept, real_a, 0), np.where(kept, real_b.reshape(a.shape), 0)
        return real_a.reshape(shape), real_b.reshape(shape)  # type: ignore[arg-type]

    def add(self, native_a: Array, native_b: Array, kept: Array | None, measures_noise: bool) -> Errors:
        a, b = self.real(native_a, native_b, kept)
        difference = b - a
        energy, error_energy = _dot(a, a), _dot(difference, difference)
        nonfinite: Array = np.zeros(len(a), bool)
        if not np.isfinite(energy + error_energy).all():  # a NaN, or merely squares too large for float32
            a, b = _without_equal_infinities(*self.real(native_a, native_b, kept, np.float64))
            nonfinite = ~np.asarray((np.isfinite(_rows(a)) & np.isfinite(_rows(b))).all(axis=1))
            a, b = (np.where(nonfinite.reshape(-1, *(1,) * (a.ndim - 1)), 0.0, side) for side in (a, b))
            difference = b - a
            energy, error_energy = _dot(a, a), _dot(difference, difference)
        size = _rows(np.abs(difference))
        largest = size.max(axis=1, initial=0)
        counts = np.full(len(a), size.shape[1]) if kept is None else _rows(kept).sum(axis=1)
        totals = (counts[~nonfinite], _total(difference), _total(size), energy, error_energy, _dot(a, difference))
        for name, values in zip(self._sums, totals):
            self._sums[name] += float(np.sum(values, dtype=np.float64))
        self._largest = max(self._largest, float(largest.max()))
        usable = slice(None) if not nonfinite.any() else ~nonfinite
        for channels in self._channels:
            channels.add(a[usable], b[usable], difference[usable])
        if measures_noise:
            self._add_noise(a, difference)
        exceeds = self._exceeds(_rows(a), size, largest) | self._integers_differ(native_a, native_b, kept)
        unknown = np.where(nonfinite, np.nan, 0)
        return Errors(exceeds, nonfinite, largest + unknown, np.sqrt(error_energy / counts.clip(1)) + unknown)

    def worst_element(self, native_a: Array, native_b: Array, kept: Array | None) -> dict[str, Any] | None:
        """Of a stack of one frame: the element furthest past the tolerance, or None if all are within it."""
        a, b = (side[0, ...] for side in _without_equal_infinities(*self.real(native_a, native_b, kept, np.float64)))
        excess = np.abs(b - a) - (self.tolerance.absolute + self.tolerance.relative * np.abs(a))
        excess = np.where(np.isfinite(a) & np.isfinite(b), excess, np.inf)
        if not (over := int(np.count_nonzero(excess > 0))):
            return None
        index = np.unravel_index(excess.argmax(), a.shape)
        return {
            "index": [int(i) for i in index],
            "a": float(a[index]),
            "b": float(b[index]),
            "over": over,
            "of": a.size,
        }

    def dead_channels(self) -> list[str]:
        return [f"{channels.noun} {index}" for channels in self._channels for index in channels.dead()]

    def metrics(self) -> dict[str, Any]:
        """SQNR is infinite where there is no error at all; JSON shows that as null."""
        count, difference, size, aa, dd, ad = self._sums.values()
        if not count:
            return {}
        norms = math.sqrt(aa) * math.sqrt(max(aa + 2 * ad + dd, 0))
        worst = min(filter(None, (c.worst() for c in self._channels)), key=lambda found: found["sqnr_db"], default=None)
        sqnr = math.inf if not dd else 10 * math.log10(aa / dd) if aa / dd > 0 else -math.inf
        return {
            "shape": format_shape(self.a.shape),
            "max_error": self._largest,
            "max_error_steps": self._largest / step if (step := self.b.scale or self.a.scale) else None,
            "mean_error": size / count,
            "rms_error": math.sqrt(dd / count),
            "bias": difference / count,
            "sqnr_db": sqnr,
            "cosine": 1.0 if not dd else min(1.0, (aa + ad) / norms) if norms else 0.0,
            "gain": (aa + ad) / aa if aa else None,
            "channel_sqnr_db": worst["sqnr_db"] if worst else sqnr,
            "worst_channel": worst["channel"] if worst else None,
        }

    def scale(self) -> Scale:
        rounding = relative_precision(self.a) + self.b.relative_print_error
        step = (self.a.scale or 0.0) + 2 * self.b.print_error
        floor = rounding * math.sqrt(self._sums["aa"] / max(self._sums["count"], 1)) + step / 2
        sizes = channel_axes(without_leading_ones(self.a.shape)).values()
        slices = tuple((channels.noun, 0, size) for channels, size in zip(self._channels, sizes))
        return Scale("RMS error", floor, rounding * self._peak + step, floor, slices=slices)

    def noise(self, rms: Array, largest: Array) -> NoiseBlock:
        """Hands over the moments gathered since the last call."""
        moments, self._moments = self._moments, np.zeros_like(self._moments)
        return NoiseBlock(rms, largest, moments)

    def _exceeds(self, a: Array, size: Array, largest: Array) -> Array:
        exceeds = largest > self.tolerance.absolute
        if self.tolerance.relative and exceeds.any():
            rows = slice(None) if exceeds.all() else exceeds
            allowed = np.abs(a[rows])
            allowed *= self.tolerance.relative
            allowed += self.tolerance.absolute
            exceeds[np.flatnonzero(exceeds)] = (size[rows] > allowed).any(axis=1)
        return np.asarray(exceeds)

    def _integers_differ(self, a: Array, b: Array, kept: Array | None) -> Array | bool:
        """Float64 cannot tell 64-bit integers apart, which matters only when they must be equal."""
        is_wide = a.dtype == b.dtype and a.dtype.kind in "iu" and a.dtype.itemsize == 8
        if not is_wide or self.tolerance.relative or self.tolerance.absolute >= 1 or self.a.scale or self.b.scale:
            return False
        return np.asarray(((_rows(a) != _rows(b)) & (True if kept is None else _rows(kept))).any(axis=1))

    def _add_noise(self, a: Array, difference: Array) -> None:
        if not a.size:
            return
        self._peak = max(self._peak, float(np.abs(a).max()))
        signed, size = (
            np.hstack([channel_means(values, c.axis) for c in self._channels] or [_rows(values).mean(axis=1)[:, None]])
            for values in (difference.astype(np.float64), np.abs(difference, dtype=np.float64))
        )
        self._moments += [signed.sum(axis=0), size.sum(axis=0), np.square(signed).sum(axis=0)]


def _without_equal_infinities(a: Array, b: Array) -> tuple[Array, Array]:
    """They agree, as in a mask, unless a frame of several values holds nothing else."""
    agree = np.isinf(a) & (a == b)
    if a[0].size > 1:
        agree[_rows(agree).all(axis=1)] = False
    return np.where(agree, 0.0, a), np.where(agree, 0.0, b)


def _rows(values: Array) -> Array:
    return values.reshape(len(values), values[0].size)


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", _rows(a), _rows(b)))


def _total(values: Array) -> Array:
    return np.asarray(np.einsum("ij->i", _rows(values)))
