"""What a model file says of its own use: TFLite's metadata, and that of Ultralytics' exports."""

import ast
import json
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.formats.flatbuffer import FlatTable
from xcheck.records.errors import InputError

# Field numbers in TFLite's metadata_schema.fbs.
_SUBGRAPHS, _INPUT_TENSORS, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 0, 1, 0, 1
_NORMALIZATION_OPTIONS = 1
_ULTRALYTICS_KEYS = ("stride", "names")
_LITERAL_KEYS = ("names", "imgsz", "kpt_shape")


@dataclass(frozen=True)
class Metadata:
    mean: tuple[float, ...] = ()  # of the first input, which takes (pixel - mean) / std
    std: tuple[float, ...] = ()
    yolo_task: str | None = None  # as Ultralytics names it: detect, segment, pose, obb or classify
    classes: int | None = None
    joints: tuple[int, int] | None = None  # of a pose head: how many, and the values of each
    size: tuple[int, int] | None = None  # the width and height that it was exported for


def read_metadata(model: Path) -> Metadata:
    """Empty for other formats, and for a model that says nothing."""
    try:
        if model.suffix.lower() == ".onnx":
            return _of_onnx(model)
        if model.suffix.lower() in (".tflite", ".lite"):
            return _of_tflite(model)
    except OSError as error:
        raise InputError(f"Cannot read {model}: {error.strerror}. Check the path and its permissions.") from None
    except (ValueError, TypeError, SyntaxError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"The metadata of {model} is damaged: {error}. Export the model again.") from None
    return Metadata()


def _of_onnx(path: Path) -> Metadata:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return Metadata()  # whether this is a model is for its runtime to say
    entries = {entry.key: entry.value for entry in model.metadata_props}
    if any(key not in entries for key in _ULTRALYTICS_KEYS):
        return Metadata()
    # YOLOv5 names no task, and marks its classifiers as it does its detectors.
    if "task" not in entries and any(len(output.type.tensor_type.shape.dim) == 3 for output in model.graph.output):
        entries["task"] = "detect"
    return _of_ultralytics(entries | {key: ast.literal_eval(entries[key]) for key in _LITERAL_KEYS if key in entries})


def _of_ultralytics(entries: Mapping[str, Any]) -> Metadata:
    size = None
    if isinstance(entries.get("imgsz"), list):
        height, width = entries["imgsz"]
        size = int(width), int(height)
    joints = None
    if entries.get("task") == "pose" and entries.get("kpt_shape"):
        count, values = entries["kpt_shape"]
        joints = int(count), int(values)
    return Metadata(yolo_task=entries.get("task"), classes=len(entries["names"]) or None, joints=joints, size=size)


def _of_tflite(path: Path) -> Metadata:
    from ai_edge_litert import schema_py_generated as schema

    if zipfile.is_zipfile(path):  # files that go with a model are appended to it as an archive
        with zipfile.ZipFile(path) as archive:
            entries = json.loads(archive.read("metadata.json")) if "metadata.json" in archive.namelist() else {}
        if all(key in entries for key in _ULTRALYTICS_KEYS):
            return _of_ultralytics(entries)
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        return Metadata()
    model = schema.Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == b"TFLITE_METADATA" and (buffer := model.Buffers(entry.Buffer())).DataLength():
            return _normalization(buffer.DataAsNumpy().tobytes())
    return Metadata()


def _normalization(content: bytes) -> Metadata:
    graph = next(FlatTable(content).elements(_SUBGRAPHS), None)
    first_input = next(graph.elements(_INPUT_TENSORS), None) if graph else None
    if first_input is None:
        return Metadata()
    for unit in first_input.elements(_PROCESS_UNITS):
        if unit.scalar(_OPTIONS_TYPE, "B") == _NORMALIZATION_OPTIONS and (options := unit.table(_OPTIONS)):
            return Metadata(_shortest(options.vector(_MEAN, "f")), _shortest(options.vector(_STD, "f")))
    return Metadata()


def _shortest(values: Sequence[float]) -> tuple[float, ...]:
    """float32 values as they were typed: 0.1, and not 0.10000000149."""
    return tuple(float(str(np.float32(value))) for value in values)
