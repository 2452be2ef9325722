"""MLPerf LoadGen's mlperf_log_accuracy.json."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from xcheck.formats.mlperf_log import PayloadLog, open_log
from xcheck.importers.base import Importer, head_text
from xcheck.importers.frames import are_class_ids, class_ids, frames_per_batch
from xcheck.importers.raw import decode, item_size
from xcheck.numerics.values import spaced
from xcheck.records.errors import InputError, counted, note, some, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Stack
from xcheck.tasks import holds, may_hold, task_holding

BOX_VALUES = 7  # the sample's index, ymin, xmin, ymax, xmax, score, class
_MOST_CLASSES = 100_000
LOG_NAME = "mlperf_log_accuracy.json"
Payload = Literal["id", "top-k", "vector", "detections"]
LOG_OPTIONS = (
    Option("payload", "What an entry holds. An id may be followed by junk.", choices=get_args(Payload)),
    Option("repeats", "When entries of one sample disagree.", default="refuse", choices=("refuse", "first")),
)
_X1_Y1_X2_Y2_SCORE_CLASS = [2, 1, 4, 3, 5, 6]
_LOG_FORMATS = ("mlperf", "ck")  # the importers that name frames after a log's sample numbers


@dataclass(frozen=True)
class PayloadForm:
    payload: Payload
    dtype: str


def choose_reading(importer: Importer, payloads: Sequence[bytes]) -> PayloadForm:
    """`payloads` are a sample of the log's."""
    dtype, payload = importer.outputs.get("dtype", "output"), importer.settings["payload"]
    order, size = importer.outputs.get("byte-order", "output"), len(payloads[0])
    if payload is None and dtype in (None, "float32"):
        is_boxes = may_hold(importer.context.task, "boxes") and _are_boxes(payloads, order)
        payload = "detections" if is_boxes or holds(importer.context.task, "boxes") else None
    if payload == "detections":
        return PayloadForm(payload, dtype or "float32")
    if dtype is None:
        dtype = _only_dtype(importer, [p for p in payloads if len(p) == size], payload, order)
        note(f"Reading the payloads as {dtype}, the only type that fits them; -o dtype=TYPE overrides that.")
    elif payload is None and size == 4:
        _check_four_bytes(importer, dtype, b"".join(p for p in payloads if len(p) == size), order)
    return PayloadForm(payload or _payload(importer, dtype, payloads, order), dtype)


def _check_four_bytes(importer: Importer, dtype: str, content: bytes, order: str | None) -> None:
    """Read as each other, int32 and float32 class ids are billions or all but zero, and still look like results."""
    other = {"int32": "float32", "float32": "int32"}.get(dtype)
    is_for_classes = may_hold(importer.context.task, "classes")
    if other is None or not is_for_classes or are_class_ids(decode(content, dtype, order), _MOST_CLASSES):
        return
    if are_class_ids(decode(content, other, order), _MOST_CLASSES):
        raise InputError(
            f"As {dtype}, the payloads of {importer.path} are no class ids, and as {other} they are. "
            f"Use -o dtype={other}, or insist with -o payload=id or -o payload=vector."
        )


def _payload(importer: Importer, dtype: str, payloads: Sequence[bytes], order: str | None) -> Payload:
    size, twin = len(payloads[0]), importer.outputs.twin("output")
    count = size / item_size(dtype)
    says_vector = any(importer.outputs.get(key, "output") is not None for key in ("shape", "scale", "zero-point"))
    is_twin = twin is not None and twin.dtype == dtype and math.prod(axis or 0 for axis in twin.shape) == count
    if says_vector or is_twin or not may_hold(importer.context.task, "classes"):
        return "vector"
    if count == 2 and "int" in dtype:
        warn(
            "Each payload holds two integers, which are read as a class id and junk. "
            "If they are two scores, add -o payload=vector; if two classes, -o payload=top-k."
        )
        return "id"
    if count != 1:
        return "id" if _is_id_and_junk(importer, dtype, [p for p in payloads if len(p) == size], order) else "vector"
    is_whole = are_class_ids(decode(b"".join(p for p in payloads if len(p) == size), dtype, order))
    return "id" if is_whole or "int" in dtype else "vector"


def _is_id_and_junk(importer: Importer, dtype: str, payloads: Sequence[bytes], order: str | None) -> bool:
    """Whether payloads that cannot be the reference's scores start with one of its classes, and go on with none."""
    classes, size, width = importer.context.class_count, len(payloads[0]), item_size(dtype)
    if not classes or width < 4 or not width < size < width * (classes - 1):
        return False
    firsts = decode(b"".join(payload[:width] for payload in payloads), dtype, order)
    whole = decode(b"".join(payload[: size - size % width] for payload in payloads), dtype, order)
    is_list = size % width == 0 and _holds_ids(dtype, whole.reshape(len(payloads), -1), "top-k")
    if is_list or not are_class_ids(firsts, classes + 1) or not firsts.max() > 1:
        return False
    warn(f"Each payload is read as a class id and {size - width:,} bytes of junk. -o payload=vector keeps it whole.")
    return True


def _only_dtype(importer: Importer, payloads: Sequence[bytes], payload: str | None, order: str | None) -> str:
    size = len(payloads[0])
    rows = {
        dtype: decode(b"".join(payloads), dtype, order).reshape(len(payloads), -1)
        for dtype in ("int64", "int32", "float32", "float64")
        if size and size % item_size(dtype) == 0
    }
    # An int64 is an int32 and four zero bytes, and zero is zero in every type: such readings agree, and count once.
    plausible = {
        (values[:, 0].astype(np.int64).tobytes() if payload != "top-k" else dtype): dtype
        for dtype, values in reversed(rows.items())
        if payload != "vector" and _holds_ids(dtype, values, payload)
    }
    dtypes = list(plausible.values())
    if payload in (None, "vector"):
        dtypes += _vector_dtypes(importer, size, rows.get("float32"))
    if len(dtypes) == 1:
        return dtypes[0]
    could_be = " or ".join(dict.fromkeys(dtypes)) if len(set(dtypes)) > 1 else "several types"
    raise InputError(
        f"{importer.path} does not say what its payloads of {size:,} bytes hold, and they could be {could_be}. "
        "Name the type with -o dtype=TYPE, such as float32, int32 or int8."
    )


def _holds_ids(dtype: str, rows: Array, payload: str | None) -> bool:
    if payload == "top-k":
        return are_class_ids(rows, _MOST_CLASSES) and bool(np.diff(np.sort(rows, axis=1), axis=1).all())
    has_junk = payload == "id" or (dtype == "int32" and rows.shape[1] == 2)
    return (rows.shape[1] == 1 or has_junk) and are_class_ids(rows[:, 0], _MOST_CLASSES)


def _vector_dtypes(importer: Importer, size: int, floats: Array | None) -> list[str]:
    twin = importer.outputs.twin("output")
    count = math.prod(axis or 0 for axis in twin.shape) if twin else 0
    if twin and size == count * item_size(twin.dtype):
        return [twin.dtype]
    if floats is None or floats.shape[1] < 2:
        return []
    with np.errstate(all="ignore"):
        are_probabilities = floats.min() >= 0 and np.all(abs(floats.sum(axis=1, dtype=np.float64) - 1) < 0.01)
        is_dequantized = floats.shape[1] == count and np.all((floats == 0) | (abs(floats) > 1e-30))
    return ["float32"] if are_probabilities or is_dequantized else []


def _are_boxes(payloads: Sequence[bytes], order: str | None) -> bool:
    if any(len(payload) % (4 * BOX_VALUES) for payload in payloads) or not any(payloads):
        return False
    frames = [decode(payload, "float32", order).reshape(-1, BOX_VALUES) for payload in payloads]
    boxes = np.concatenate(frames)
    if not (are_class_ids(boxes[:, [0, 6]]) and all(np.all(frame[:, 0] == frame[:1, 0]) for frame in frames)):
        return False
    are_scores = np.all((boxes[:, 5] >= 0) & (boxes[:, 5] <= 1))
    return bool(are_scores and np.mean((boxes[:, 3] > boxes[:, 1]) & (boxes[:, 4] > boxes[:, 2])) > 0.5)


class MlperfImporter(Importer):
    """mlperf_log_accuracy.json, or its folder: class ids, vectors or detections, joined by qsl_idx."""

    aliases = ("loadgen",)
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
        spread = spaced(np.arange(len(log.samples)), self._step)
        self._reading: PayloadForm = choose_reading(importer, sorted(log.payloads(spread), key=lambda data: not data))

    def batches(self) -> Iterator[FrameBatch]:
        importer, log, reading = self._importer, self._log, self._reading
        self._check_sizes()
        samples, entries, owners = np.unique(log.samples, return_index=True, return_inverse=True)
        self._check_repeats(entries[owners])
        importer.details |= {"entries": len(log.samples), "payload": reading.payload, "dtype": reading.dtype}
        if reading.payload == "detections":
            importer.task = task_holding("boxes").name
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
        is_log = context.like is not None and context.like.provenance.import_format in _LOG_FORMATS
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
        varies = payload == "vector" and self._importer.outputs.varies("output")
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
