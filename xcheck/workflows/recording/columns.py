"""Regroups batches of any size into chunks, and lays their fields out as arrays."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xcheck.formats.arrays import check_frame_size
from xcheck.records.errors import InputError
from xcheck.records.frames import DIGEST_BYTES, NO_CLASS, FrameBatch
from xcheck.records.tensors import Array, Stack, join_stacks, largest_frame_bytes

_UNKNOWN_DIGEST = bytes(DIGEST_BYTES)


def batch_bytes(batch: FrameBatch) -> int:
    stacks = batch.outputs.values()
    return sum(frames.nbytes if isinstance(frames, np.ndarray) else sum(f.nbytes for f in frames) for frames in stacks)


def join_batches(batches: Sequence[FrameBatch], most_frames: int) -> Iterator[FrameBatch]:
    """The same frames, in batches of at most `most_frames`. Batches that differ in their fields stay apart."""
    for _, alike in itertools.groupby(batches, key=_fields):
        whole = _join(list(alike))
        for start in range(0, len(whole), most_frames):
            yield _slice(whole, slice(start, start + most_frames))


def basic_columns(batch: FrameBatch) -> dict[str, Array]:
    if "\0" in "".join(batch.names) or not all(batch.names):
        raise InputError("A frame's name is empty or holds a NUL character. Give every frame a name.")
    digests = b"".join(digest or _UNKNOWN_DIGEST for digest in _each(batch.digests, batch))
    labels = [NO_CLASS if label is None else label for label in _each(batch.labels, batch)]
    return {
        "digest": np.frombuffer(digests, np.uint8).reshape(len(batch), DIGEST_BYTES),
        "label": np.array(labels, np.int32),
        "latency": np.array(_each(batch.latencies_ms, batch), np.float32),
    }


def pad_columns(values: Array, width: int, filler: float) -> Array:
    return np.pad(values[:, :width], ((0, 0), (0, max(0, width - values.shape[1]))), constant_values=filler)


def _each(values: Sequence[Any] | None, batch: FrameBatch) -> Sequence[Any]:
    return [None] * len(batch) if values is None else values


def _fields(batch: FrameBatch) -> object:
    for name, frames in batch.outputs.items():
        if len(frames) != len(batch):
            raise InputError(f"The output {name} has {len(frames):,} frames for {len(batch):,} names.")
    dtypes = {name: frames[0].dtype for name, frames in batch.outputs.items()}
    return dtypes, None if batch.classes is None else batch.classes.shape[1:], batch.scores is None


def _join(batches: list[FrameBatch]) -> FrameBatch:
    first = batches[0]
    return FrameBatch(
        names=[name for batch in batches for name in batch.names],
        outputs={name: _join_output(name, [batch.outputs[name] for batch in batches]) for name in first.outputs},
        classes=None if first.classes is None else np.concatenate([np.asarray(batch.classes) for batch in batches]),
        scores=None if first.scores is None else np.concatenate([np.asarray(batch.scores) for batch in batches]),
        labels=[label for batch in batches for label in _each(batch.labels, batch)],
        digests=[digest for batch in batches for digest in _each(batch.digests, batch)],
        latencies_ms=[latency for batch in batches for latency in _each(batch.latencies_ms, batch)],
    )


def _join_output(name: str, stacks: list[Stack]) -> Stack:
    frames = join_stacks(stacks)
    check_frame_size(largest_frame_bytes(frames), f"The output {name}")
    return frames


def _slice(batch: FrameBatch, part: slice) -> FrameBatch:
    optional = (batch.classes, batch.scores, batch.labels, batch.digests, batch.latencies_ms)
    sliced: list[Any] = [None if values is None else values[part] for values in optional]
    return FrameBatch(batch.names[part], {name: frames[part] for name, frames in batch.outputs.items()}, *sliced)
