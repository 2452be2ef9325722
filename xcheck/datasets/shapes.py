"""Fitting stored tensors to a model's input. Only axes of length 1 come and go unasked; nothing is transposed."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from xcheck.datasets.preprocess import Preprocess
from xcheck.datasets.sources import File
from xcheck.records.errors import InputError, warn
from xcheck.records.tensors import Array, TensorSpec, fits, format_shape

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ImageShape:
    """An input, read as an image."""

    size: tuple[int, int] | None  # width and height, unless they are free
    channels: int
    channel_axis: int | None  # -1 or -3, or None for gray without such an axis
    rank: int

    @property
    def layout(self) -> str:
        return "nchw" if self.channel_axis == -3 else "nhwc"

    def from_hwc(self, values: Array) -> Array:
        values = values[..., 0] if self.channel_axis is None else np.moveaxis(values, -1, self.channel_axis)
        return values.reshape((1,) * (self.rank - values.ndim) + values.shape)


@cache
def image_shape(spec: TensorSpec) -> ImageShape | None:
    if len(spec.shape) not in (3, 4):
        return None
    first, middle, last = spec.shape[-3:]
    if len(spec.shape) == 3 and first in (1, None) and last not in _CHANNEL_COUNTS:
        height, width, channels, axis = middle, last, 1, None
    elif first in _CHANNEL_COUNTS and (last not in _CHANNEL_COUNTS or (first == 3 != last)):
        height, width, channels, axis = middle, last, first or 0, -3
    elif last in _CHANNEL_COUNTS:
        height, width, channels, axis = first, middle, last or 0, -1
    elif spec.shape[1:] == (None, None, None):  # as Hugging Face exports its vision models
        height, width, channels, axis = None, None, 3, -3
    else:
        return None
    return ImageShape((width, height) if width and height else None, channels, axis, len(spec.shape))


def _transposes(spec: TensorSpec, preprocess: Preprocess) -> bool:
    return preprocess.layout is not None and preprocess.layout != _layout(spec)


def _layout(spec: TensorSpec) -> str | None:
    shape = image_shape(spec)
    return shape.layout if shape else None


def _to_layout(values: Array, layout: str | None) -> Array:
    if values.ndim < 3 or layout is None:
        return values
    return np.moveaxis(values, -1, -3) if layout == "nchw" else np.moveaxis(values, -3, -1)


def _reshaped(values: Array, wanted: tuple[int | None, ...]) -> Array | None:
    one_frame = (1, *wanted[1:])
    if wanted and fits(values.shape, wanted[1:]):
        return values[None]
    if fits(values.shape, wanted) or (wanted and fits(values.shape, one_frame)):
        return values
    for shape in (one_frame, wanted):
        sizes = [size for size in shape if size is not None]
        is_flat = values.squeeze().ndim <= 1 and values.size == math.prod(sizes)
        if len(sizes) == len(shape) and (is_flat or list(values.squeeze().shape) == [s for s in sizes if s != 1]):
            return values.reshape(sizes if wanted else ())
    return None


def fit_shape(values: Array, spec: TensorSpec, preprocess: Preprocess, frame: str) -> Array:
    """`values` with the input's rank. A preset declares the data to be images, whose layout follows the model."""
    if _transposes(spec, preprocess):
        values = _to_layout(values, _layout(spec))
    if (fitted := _reshaped(values, spec.shape)) is not None:
        return fitted
    transposed = _reshaped(_to_layout(values, _layout(spec)), spec.shape) if preprocess.layout is None else None
    if transposed is not None and preprocess.preset:
        return transposed
    cure = "Check that the data is for this model, or reshape it with --preprocess file.py:function."
    if not spec.shape:  # onnxruntime reports an unknown rank in the same way
        cure = "If the model declares no shape for it, export it with one; its axes may be free."
    if transposed is not None:
        stored = "nhwc" if _layout(spec) == "nchw" else "nchw"
        cure = f"If the data is {stored.upper()}, say so with --preprocess layout={stored}."
    raise InputError(
        f"Frame {frame} has the shape {format_shape(values.shape)}, and the model's input {spec.name} is "
        f"{format_shape(spec.shape)}. {cure}"
    )


def parse_raw(file: File, spec: TensorSpec, preprocess: Preprocess) -> Array:
    """A headerless file: one frame, or as many rows as it holds along the input's one free axis."""
    dtype = np.dtype(preprocess.dtype or spec.dtype).newbyteorder("<")
    shape = [1, *spec.shape[1:]] if spec.shape else []
    if _transposes(spec, preprocess) and len(shape) >= 3:
        *outer, first, middle, last = shape
        shape = [*outer, middle, last, first] if preprocess.layout == "nhwc" else [*outer, last, first, middle]
    if shape.count(None) > 1:
        raise InputError(f"A raw file cannot give the free axes of {spec.name} ({spec}). Use .npy files instead.")
    frame_values = math.prod(size or 1 for size in shape)
    rows, rest = divmod(len(file.content), frame_values * dtype.itemsize)
    # Four rows of int8 are as long as one of float32, so several rows need a dtype that is beyond doubt.
    is_batch = bool(spec.shape) and spec.shape[0] in (None, rows) and (preprocess.dtype or dtype == np.float32)
    if rest or not (rows == 1 or (rows and (None in shape or is_batch))):
        per_value = len(file.content) / frame_values
        likely = {1: "int8 or uint8", 2: "float16 or int16", 4: "float32", 8: "float64"}.get(per_value)  # type: ignore[call-overload]
        raise InputError(
            f"{file.path} holds {len(file.content):,} bytes, and one frame of {spec.name} as {dtype.name} "
            f"{format_shape(shape)} needs {frame_values * dtype.itemsize:,}. "
            f"{f'Its size fits {likely}: say' if likely else 'If it holds another type, say'} so with --preprocess "
            "dtype=TYPE, and add scale=S,zero-point=Z if it is quantized."
        )
    if rows > 1 and None not in shape:
        shape[0] = rows
        if not preprocess.dtype:
            warn(f"Raw files are read as {rows} rows of float32 each. Confirm or change it: --preprocess dtype=TYPE.")
    values = np.frombuffer(file.content, dtype).reshape([size or -1 for size in shape])
    return values.astype(dtype.newbyteorder("="), copy=False)
