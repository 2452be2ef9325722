"""Messages between xcheck and a worker: a line of JSON, then the bytes of its arrays.

No pickle, so the two ends may differ in their Python and their numpy.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from xcheck.records.tensors import Array

_ARRAY = "__array__"


def send(stream: IO[bytes], message: Any) -> None:
    """Dataclasses arrive as dictionaries, tuples as lists and paths as text."""
    arrays: list[Array] = []

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                raise TypeError("an array of Python objects is no tensor")
            arrays.append(value)
            return {_ARRAY: [value.dtype.str, value.shape]}
        if isinstance(value, np.generic):
            return value.item()
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)

    stream.write(json.dumps(message, default=encode).encode() + b"\n")
    for array in arrays:
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The next message. Raises EOFError once the other end has gone."""

    def decode(value: dict[str, Any]) -> Any:
        if _ARRAY not in value:
            return value
        dtype, shape = value[_ARRAY]
        content = np.empty(math.prod(shape) * np.dtype(dtype).itemsize, np.uint8)
        if stream.readinto(content.data) < content.size:  # type: ignore[attr-defined]
            raise EOFError
        return content.view(dtype).reshape(shape)

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode)
