"""MLPerf LoadGen's mlperf_log_accuracy.json."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from xcheck.formats.mlperf_log import PayloadLog, open_log
from xcheck.importers.base import Importer
from xcheck.importers.frames import class_ids, frames_per_batch
from xcheck.importers.mlperf_reading import BOX_VALUES, Reading, choose_reading
from xcheck.importers.raw import decode, item_size
from xcheck.importers.sniff import head_text
from xcheck.records.errors import InputError, counted, note, some, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Stack

LOG_NAME = "mlperf_log_accuracy.json"
LOG_OPTIONS = (
    Option(
        "payload",
        "What an entry holds. An id may be followed by junk.",
        choices=("id", "top-k", "vector", "detections"),
    ),
    Option("repeats", "When entries of one sample disagree.", default="refuse", choices=("refuse", "first")),
)
_X1_Y1_X2_Y2_SCORE_CLASS = [2, 1, 4, 3, 5, 6]


class MlperfImporter(Importer):
    """mlperf_log_accuracy.json, or its folder: class ids, vectors or detections, joined by qsl_idx."""

    options = LOG_OPTIONS

    @classmethod
    def detect(cls, path: Path) -> bool:
        if path.is_dir():
            return (path / LOG_NAME).is_file()
        is_log = re.match(r'\[\s*\{\s*"(seq_id"|qsl_idx"|data"\s*:\s*"[0-9A-Fa-f]*("|$))', head_text(path, 1024))
        return bool(is_log) or path.name.lower() == LOG_NAME

    def batches(self) -> Iterator[FrameBatch]:
        with open_log(self.path / LOG_NAME if self.path.is_dir() else self.path) as log:
            yield from LogFrames(self, log).batches()


class LogFrames:
    """A log's samples in their order, each once."""

    def __init__(self, importer: Importer, log: PayloadLog) -> None:
        if not len(log.samples):
            raise InputError(
                f"{log.label} is empty: it holds no samples, as after a performance run. Run LoadGen in accuracy mode."
            )
        if not log.sizes.any():
            raise InputError(f"Every entry of {log.label} has empty data. Make the harness return its responses.")
        self._importer, self._log = importer, log
        self._step = frames_per_batch(int(log.sizes.max()))
        importer.outputs.bind(["output"])
        importer.declares_order = True  # by qsl_idx
        self._byte_order = importer.outputs.get("byte-order", "output")
        spread = np.unique(np.linspace(0, len(log.samples) - 1, self._step).astype(np.int64))
        self._reading: Reading = choose_reading(importer, sorted(log.payloads(spread), key=lambda data: not data))

    def batches(self) -> Iterator[FrameBatch]:
        importer, log, reading = self._importer, self._log, self._reading
        self._check_sizes()
        samples, entries, owners = np.unique(log.samples, return_index=True, return_inverse=True)
        self._check_repeats(entries[owners])
        importer.details |= {"entries": len(log.samples), "payload": reading.payload, "dtype": reading.dtype}
        if reading.payload == "detections":
            importer.task = "detection"
        name = self._naming()
        name(int(samples[-1]))  # fail before the work
        for start in range(0, len(samples), self._step):
            names = list(map(name, samples[start : start + self._step].tolist()))
            payloads = self._payloads(entries[start : start + self._step])
            if reading.payload in ("id", "top-k"):
                yield FrameBatch(names, classes=class_ids(np.asarray(self._rows(payloads)), log.label))
            elif reading.payload == "vector":
                yield FrameBatch(names, {"output": self._rows(payloads)})
            else:
                boxes = (self._decode(payload).reshape(-1, BOX_VALUES) for payload in payloads)
                rows = [box[:, _X1_Y1_X2_Y2_SCORE_CLASS].astype(np.float32) for box in boxes]
                yield FrameBatch(names, {"detections": rows})

    def _naming(self) -> Callable[[int], str]:
        """A reference that is itself a sampled log has gaps, so its nth frame is not sample n."""
        context = self._importer.context
        is_log = context.like is not None and "entries" in context.like.provenance.details
        return str if is_log and all(map(str.isdecimal, context.names or ())) else context.name

    def _payloads(self, entries: Array) -> list[bytes]:
        payloads, size = self._log.payloads(entries), item_size(self._reading.dtype)
        return [payload[:size] for payload in payloads] if self._reading.payload == "id" else payloads

    def _decode(self, content: bytes) -> Array:
        return decode(content, self._reading.dtype, self._byte_order)

    def _rows(self, payloads: list[bytes]) -> Stack:
        if len(set(map(len, payloads))) > 1:
            return list(map(self._decode, payloads))
        return self._decode(b"".join(payloads)).reshape(len(payloads), -1 if payloads[0] else 0)

    def _check_sizes(self) -> None:
        log, (payload, dtype) = self._log, (self._reading.payload, self._reading.dtype)
        unit = item_size(dtype) * (BOX_VALUES if payload == "detections" else 1)
        twin = self._importer.outputs.twin("output")
        varies = payload == "vector" and None in (
            self._importer.outputs.shape("output") or (twin.shape if twin else ())
        )
        wrong, needed = (log.sizes < unit, unit) if payload == "id" else (log.sizes % unit > 0, f"a multiple of {unit}")
        if not wrong.any() and payload in ("vector", "top-k") and not varies:
            sizes, counts = np.unique(log.sizes, return_counts=True)
            wrong, needed = log.sizes != sizes[counts.argmax()], f"{sizes[counts.argmax()]:,}, as the others have"
        if wrong.any():
            raise InputError(
                f"In {log.label}, qsl_idx {log.samples[wrong][0]} has a payload of the wrong length: "
                f"{log.sizes[wrong][0]:,} bytes, where {dtype} ({payload}) needs {needed}. "
                "Check -o dtype and -o payload; -o shape=? allows lengths that vary."
            )

    def _check_repeats(self, firsts: Array) -> None:
        """`firsts` gives, for each entry, the first entry of its sample."""
        repeats = np.flatnonzero(firsts != np.arange(len(firsts)))
        differing: dict[int, None] = {}
        for start in range(0, len(repeats), self._step):
            part = repeats[start : start + self._step]
            pairs = zip(self._log.samples[part].tolist(), self._payloads(part), self._payloads(firsts[part]))
            differing |= dict.fromkeys(sample for sample, again, first in pairs if again != first)
        if not differing:
            if len(repeats):
                note(f"{len(repeats):,} of {len(firsts):,} entries repeat a sample, with the same result.")
            return
        problem = (
            f"In {self._log.label}, the repeated entries of {counted(len(differing), 'sample')} disagree: "
            f"qsl_idx {some(differing)}."
        )
        if self._importer.settings["repeats"] != "first":
            raise InputError(f"{problem} The system is not deterministic; -o repeats=first keeps the first of each.")
        warn(f"{problem} The first of each is kept.")
