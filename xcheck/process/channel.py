"""Messages between xcheck and a worker: a line of JSON, then the bytes of its arrays.

No pickle, so the two ends may differ in their Python and their numpy. Where they share memory, the arrays that fit
go through that, which is several times quicker than a pipe. The ends take turns, so one buffer serves both ways.
"""

from __future__ import annotations

import dataclasses
import json
import math
import mmap
import os
import sys
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from xcheck.records.tensors import Array

_ARRAY = "__array__"
_SHARED_BYTES = 8 * 2**20  # only the pages that are used take memory


def offer_memory(mark: str) -> tuple[int, Array] | None:
    """A descriptor for the worker to inherit, and its memory, which starts with `mark`. None where there is none."""
    if sys.platform != "linux":
        return None
    descriptor = -1
    try:
        descriptor = os.memfd_create("xcheck")
        os.write(descriptor, mark.encode())
        os.ftruncate(descriptor, _SHARED_BYTES)
        return descriptor, _mapped(descriptor)
    except (OSError, AttributeError):  # a sandbox, a limit on files' sizes, or a Python built without it
        if descriptor >= 0:
            os.close(descriptor)
        return None


def accept_memory(descriptor: int, mark: str) -> Array | None:
    """None if a wrapper has closed the descriptor, or put something else there."""
    try:
        if descriptor < 0 or os.pread(descriptor, len(mark), 0) != mark.encode():
            return None
        memory = _mapped(descriptor)
    except OSError:
        return None
    os.close(descriptor)
    return memory


def _mapped(descriptor: int) -> Array:
    return np.frombuffer(mmap.mmap(descriptor, _SHARED_BYTES), np.uint8)


def send(stream: IO[bytes], message: Any, shared: Array | None = None) -> None:
    """Dataclasses arrive as dictionaries, tuples as lists and paths as text."""
    piped: list[Array] = []
    used = 0

    def place(content: Array) -> int | None:
        nonlocal used
        if shared is None or used + content.size > shared.size:
            piped.append(content)
            return None
        start, used = used, used + content.size
        shared[start:used] = content
        return start

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                raise TypeError("an array of Python objects is no tensor")
            start = place(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return {_ARRAY: [value.dtype.str, value.shape, start]}
        if isinstance(value, np.generic):
            return value.item()
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)

    stream.write(json.dumps(message, default=encode).encode() + b"\n")
    for content in piped:
        stream.write(content.data)
    stream.flush()


def receive(stream: IO[bytes], shared: Array | None = None) -> Any:
    """The next message. Raises EOFError once the other end has gone."""

    def decode(value: dict[str, Any]) -> Any:
        if _ARRAY not in value:
            return value
        dtype, shape, start = value[_ARRAY]
        content = np.empty(math.prod(shape) * np.dtype(dtype).itemsize, np.uint8)
        if start is not None and shared is not None:
            content[:] = shared[start : start + content.size]
        elif stream.readinto(content.data) < content.size:  # type: ignore[attr-defined]
            raise EOFError
        return content.view(dtype).reshape(shape)

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode)
