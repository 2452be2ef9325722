"""mlperf_log_accuracy.json, indexed so that its shuffled payloads can be read in any order with little memory."""

import binascii
import json
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from xcheck.formats.files import open_binary
from xcheck.formats.json_stream import array_items
from xcheck.records.errors import InputError
from xcheck.records.tensors import Array

_PAYLOAD_START = re.compile(rb'"data"\s*:\s*"')
_BETWEEN = 256  # bytes that hold all that stands between two payloads
_LONG_PAYLOAD = 1024  # hex digits from which skipping over payloads beats parsing them
_FIRST_READ = 2**22
_PUBLISHED_BYTES = 2**14


@dataclass(frozen=True)
class PayloadLog:
    """Per entry, in the log's order: its sample, and where `file` holds its payload as hex."""

    label: str
    file: IO[bytes]
    samples: Array
    offsets: Array
    sizes: Array  # in bytes, once decoded

    def payloads(self, entries: Array) -> list[bytes]:
        found: list[bytes] = []
        seek, read = self.file.seek, self.file.read
        try:
            for offset, size in zip(self.offsets[entries].tolist(), self.sizes[entries].tolist()):
                seek(offset)
                found.append(binascii.a2b_hex(read(2 * size)))
        except binascii.Error:
            raise _not_hex(self.label, self.samples[entries[len(found)]]) from None
        return found


@contextmanager
def open_log(path: Path) -> Iterator[PayloadLog]:
    with open_binary(path) as file:
        head = file.read(_PUBLISHED_BYTES)
        if re.search(rb"\n\.\.\.\r?\n", head):
            raise InputError(
                f"{path} is truncated, as published submissions are: only its two ends remain. Ask for the full log."
            )
        log = _index_in_place(file.raw, str(path))  # type: ignore[arg-type]
        if log:
            yield log
            return
    with spooled_log(array_items(path), str(path)) as log:
        yield log


@contextmanager
def spooled_log(entries: Iterable[Any], label: str) -> Iterator[PayloadLog]:
    """Copies the payloads of parsed entries to a temporary file."""
    samples, sizes = array("q"), array("q")
    with tempfile.TemporaryFile() as spool:
        for entry in entries:
            samples.append(_sample(entry, len(samples), label))
            if len(entry["data"]) % 2 or not entry["data"].isascii():
                raise _not_hex(label, samples[-1])
            sizes.append(spool.write(entry["data"].encode()) // 2)
        lengths = 2 * np.array(sizes, np.int64)
        yield PayloadLog(label, spool, np.array(samples, np.int64), np.cumsum(lengths) - lengths, lengths // 2)


def _index_in_place(file: IO[bytes], label: str) -> PayloadLog | None:
    """Jumps from payload to payload, then parses only what lies between. None unless all are long and of one length."""
    file.seek(0)
    head = file.read(_FIRST_READ)
    start = _PAYLOAD_START.search(head, 0, _BETWEEN)
    length = head.find(b'"', start.end()) - start.end() if start else 0
    if start is None or length < _LONG_PAYLOAD or length % 2:
        return None
    offsets, skeleton = array("q", [start.end()]), bytearray(head[: start.end()])
    while True:
        file.seek(offsets[-1] + length)
        between = file.read(_BETWEEN)
        if not between.startswith(b'"'):
            return None
        if not (start := _PAYLOAD_START.search(between)):
            break
        skeleton += between[: start.end()]
        offsets.append(offsets[-1] + length + start.end())
    if file.read(1):
        return None
    try:
        samples = json.loads(skeleton + between, object_hook=lambda entry: _sample(entry, 0, label))
    except (ValueError, RecursionError, InputError):
        return None  # the plain reader names the line
    if not isinstance(samples, list) or len(samples) != len(offsets) or set(map(type, samples)) != {int}:
        return None
    return PayloadLog(label, file, np.array(samples), np.array(offsets), np.full(len(samples), length // 2))


def _sample(entry: Any, number: int, label: str) -> int:
    sample = entry.get("qsl_idx") if isinstance(entry, dict) else None
    if type(sample) is not int or not 0 <= sample < 2**62 or not isinstance(entry.get("data"), str):
        raise InputError(f"Entry {number:,} of {label} lacks a qsl_idx or its data. Use the log as LoadGen wrote it.")
    return sample


def _not_hex(label: str, sample: int) -> InputError:
    return InputError(f"In {label}, the data of qsl_idx {sample} is not whole bytes of hex. Copy the log again.")
