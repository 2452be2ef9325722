"""Headerless bytes as values: their dtype, their byte order, and whether there are as many as there should be."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from xcheck.formats.shaping import Pattern, fill
from xcheck.importers.base import Importer
from xcheck.importers.frames import are_class_ids
from xcheck.records.errors import InputError, warn
from xcheck.records.tensors import Array, TensorSpec, format_shape

_BY_SIZE = {1: "int8 or uint8", 2: "float16 or int16", 4: "float32 or int32", 8: "float64 or int64"}
_SMALL = 2**23  # as float32, the bits of a smaller integer are a denormal number or NaN


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def decode(content: bytes, dtype: str, byte_order: str | None) -> Array:
    """Flat, in native byte order. bfloat16 becomes float32, which holds it exactly."""
    stored = np.dtype("uint16" if dtype == "bfloat16" else "uint8" if dtype == "bool" else dtype)
    values = np.frombuffer(content, stored.newbyteorder(">" if byte_order == "big" else "<")).astype(stored, copy=False)
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values != 0 if dtype == "bool" else values


class RawOutput:
    """Reads one output's raw files. `samples` are the contents of the first few, by frame.

    With `dequantizes`, the tool is known to write float32 whatever the model's type.
    """

    def __init__(self, importer: Importer, name: str, samples: Mapping[str, bytes], dequantizes: bool = False) -> None:
        self._importer, self._name, self._twin = importer, name, importer.outputs.twin(name)
        self._byte_order = importer.outputs.get("byte-order", name)
        self._given = importer.outputs.shape(name)
        self._first: tuple[Path, int] | None = None
        self.pattern: Pattern | None = self._given or (self._twin.shape if self._twin else None)
        self.dtype: str = importer.outputs.get("dtype", name) or self._likely_dtype(samples, dequantizes)

    def read(self, content: bytes, path: Path) -> Array:
        count, rest = divmod(len(content), item_size(self.dtype))
        self._first = self._first or (path, len(content))
        if rest or not (self._is_expected(count) or self._is_class_id(content)):
            raise self._wrong_length(len(content), path)
        if not (self.pattern and None in self.pattern) and len(content) != self._first[1]:
            raise InputError(
                f"{path} holds {len(content):,} bytes, and {self._first[0]} holds {self._first[1]:,}. One has the "
                "wrong length: copy it again. If the length varies by frame, say so, as in -o shape=?x6."
            )
        return self.values(content)

    def values(self, content: bytes) -> Array:
        return decode(content, self.dtype, self._byte_order)

    def _is_expected(self, count: int) -> bool:
        if self.pattern is None:
            return count > 0
        if fill(self.pattern, count) is not None or self.pattern.count(None) > 1:
            return True
        context = self._importer.context
        if self._given or context.like is None or context.class_count is None:
            return False
        is_list = count > 0 and self._importer.settings.get("payload") == "top-k"
        offset = context.like.class_offset if context.class_offset is None else context.class_offset
        classes = context.class_count - context.like.class_offset
        return is_list or count in (classes + offset, classes + (context.class_offset or 0))

    def _is_class_id(self, content: bytes) -> bool:
        count = self._importer.context.class_count
        return bool(count and len(content) == item_size(self.dtype) and are_class_ids(self.values(content), count))

    def _likely_dtype(self, samples: Mapping[str, bytes], dequantizes: bool) -> str:
        twin, size = self._twin, len(next(iter(samples.values())))
        words = decode(b"".join(each for each in samples.values() if len(each) % 4 == 0), "int32", self._byte_order)
        are_integers = bool(words.any() and np.all((words > -_SMALL) & (words < _SMALL)))
        four_bytes = "int32" if are_integers else "float32"
        if twin is None:
            if not dequantizes:
                warn(f"Raw files are read as {four_bytes}. Confirm or change that with -o dtype=TYPE.")
            return four_bytes
        count = math.prod(axis or 1 for axis in self.pattern or ())
        if dequantizes and (not self._are_like(twin, samples) if None in twin.shape else size == 4 * count):
            return four_bytes
        if size == count * item_size(twin.dtype) or None in twin.shape:
            return twin.dtype
        return four_bytes if size == 4 or (size % 4 == 0 and self._is_expected(size // 4)) else twin.dtype

    def _are_like(self, twin: TensorSpec, samples: Mapping[str, bytes]) -> bool:
        """Whether each is as long as the reference's output in that frame, in a way that float32 would not be."""
        shapes = (self._importer.context.shape_in_frame(twin.name, frame) for frame in samples)
        return item_size(twin.dtype) != 4 and all(
            shape is not None and len(sample) == math.prod(shape) * item_size(twin.dtype)
            for shape, sample in zip(shapes, samples.values())
        )

    def _wrong_length(self, size: int, path: Path) -> InputError:
        count = math.prod(axis or 1 for axis in self.pattern or ())
        multiple = "a multiple of " if self.pattern is None or None in self.pattern else ""
        shape = f" {format_shape(self.pattern)}" if self.pattern else ""
        likely = _BY_SIZE.get(size // count) if size % count == 0 and not multiple else None
        return InputError(
            f"{path} has the wrong length: it holds {size:,} bytes, and {self._name} as {self.dtype}{shape} needs "
            f"{multiple}{count * item_size(self.dtype):,}. "
            + (f"If it is {likely}, add -o dtype=TYPE; else copy" if likely else "Check -o dtype and -o shape, or copy")
            + " it again."
        )
