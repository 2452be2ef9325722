"""What an MLPerf log's payloads are. The log does not say, so a reading is inferred only if it alone makes sense."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.importers.base import Importer
from xcheck.importers.frames import are_class_ids
from xcheck.importers.raw import decode, item_size
from xcheck.records.errors import InputError, note, warn
from xcheck.records.tensors import Array

BOX_VALUES = 7  # the sample's index, ymin, xmin, ymax, xmax, score, class
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Reading:
    payload: str  # id, top-k, vector or detections
    dtype: str


def choose_reading(importer: Importer, payloads: Sequence[bytes]) -> Reading:
    """`payloads` are a sample of the log's."""
    dtype, payload = importer.outputs.get("dtype", "output"), importer.settings["payload"]
    order, size = importer.outputs.get("byte-order", "output"), len(payloads[0])
    if payload is None and dtype in (None, "float32"):
        is_boxes = importer.context.task in (None, "detection") and _are_boxes(payloads, order)
        payload = "detections" if is_boxes or importer.context.task == "detection" else None
    if payload == "detections":
        return Reading(payload, dtype or "float32")
    if dtype is None:
        dtype = _only_dtype(importer, [p for p in payloads if len(p) == size], payload, order)
        note(f"Reading the payloads as {dtype}, the only type that fits them; -o dtype=TYPE overrides that.")
    elif payload is None and size == 4:
        _check_four_bytes(importer, dtype, b"".join(p for p in payloads if len(p) == size), order)
    return Reading(payload or _payload(importer, dtype, payloads, order), dtype)


def _check_four_bytes(importer: Importer, dtype: str, content: bytes, order: str | None) -> None:
    """Read as each other, int32 and float32 class ids are billions or all but zero, and still look like results."""
    other = {"int32": "float32", "float32": "int32"}.get(dtype)
    is_for_classes = importer.context.task in (None, "classification")
    if other is None or not is_for_classes or are_class_ids(decode(content, dtype, order), _MOST_CLASSES):
        return
    if are_class_ids(decode(content, other, order), _MOST_CLASSES):
        raise InputError(
            f"As {dtype}, the payloads of {importer.path} are no class ids, and as {other} they are. "
            f"Use -o dtype={other}, or insist with -o payload=id or -o payload=vector."
        )


def _payload(importer: Importer, dtype: str, payloads: Sequence[bytes], order: str | None) -> str:
    size, twin = len(payloads[0]), importer.outputs.twin("output")
    count = size / item_size(dtype)
    says_vector = any(importer.outputs.get(key, "output") is not None for key in ("shape", "scale", "zero-point"))
    is_twin = twin is not None and twin.dtype == dtype and math.prod(axis or 0 for axis in twin.shape) == count
    if says_vector or is_twin or importer.context.task not in (None, "classification"):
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
