"""One field of consecutive frames as checksummed little-endian bytes."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from xcheck.records.tensors import Array, Stack, largest_frame_bytes

# Small enough that reading one frame's outputs stays cheap.
OUTPUT_CHUNK_BYTES = 2**20
TEXT = "utf-8"


class Chunk(NamedTuple):
    field: str
    start: int
    frames: int
    dtype: str
    shapes: str  # JSON: one shape for all frames, or a shape per frame
    data: bytes | memoryview

    def checksum(self) -> str:
        """Covers the description too, so that a changed dtype or position is caught like a changed byte."""
        digest = xxhash.xxh3_64(json.dumps(self[:-1]).encode())
        digest.update(self.data)
        return digest.hexdigest()

    def values(self) -> Stack:
        flat = np.frombuffer(self.data, self.dtype)
        shapes = json.loads(self.shapes)
        if len(shapes) == 1:
            return flat.reshape(self.frames, *shapes[0])
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        return [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes)]


def names_chunk(start: int, names: Sequence[str]) -> Chunk:
    return Chunk("name", start, len(names), TEXT, "[]", ("\0".join(names) + "\0").encode(TEXT, "surrogatepass"))


def split_names(data: bytes | memoryview) -> list[str]:
    return str(data, TEXT, "surrogatepass").split("\0")[:-1]


def array_chunk(field: str, start: int, frames: Stack) -> Chunk:
    if isinstance(frames, np.ndarray):
        shapes, flat = [frames.shape[1:]], frames.reshape(-1)
    else:
        shapes, flat = [frame.shape for frame in frames], np.concatenate([frame.reshape(-1) for frame in frames])
    little: Array = np.ascontiguousarray(flat, flat.dtype.newbyteorder("<"))
    return Chunk(field, start, len(frames), little.dtype.str, json.dumps(shapes), little.view(np.uint8).data)


def output_chunks(field: str, start: int, frames: Stack) -> Iterator[Chunk]:
    """Cut by bytes rather than by frames."""
    step = max(1, OUTPUT_CHUNK_BYTES // max(1, largest_frame_bytes(frames)))
    for first in range(0, len(frames), step):
        yield array_chunk(field, start + first, frames[first : first + step])
