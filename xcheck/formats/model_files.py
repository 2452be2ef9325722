"""The files that make up a model, and the build record that may lie beside it."""

import json
import mmap
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xcheck.formats.files import file_hash, open_binary, replacing
from xcheck.records.experiment import PathLike

# A tensor's external_data entry with the key "location", as protobuf encodes it. Scanning for it spares loading onnx.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
# What a stage writes beside a model, as MODEL.SUFFIX, that the runtime reads with it.
_SIDE_SUFFIXES = {".tflite": (".params",), ".pte": (".json",), ".so": (".json", ".npz")}
# How a flatbuffer holds the name of one of XMOS's custom ops: its length, its text, a zero.
_XCORE_OP = re.compile(rb"\x00\x00\x00XC_[a-z][a-z0-9_]{1,40}\x00")

SCRIPT, XCORE = ".py", ".xcore.tflite"


def model_format(model: Path) -> str:
    """The file's suffix, or XCORE for a .tflite that holds XMOS's ops."""
    if model.suffix.lower() == ".tflite" and model.is_file() and model.stat().st_size:
        with open_binary(model) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if _XCORE_OP.search(content):
                return XCORE
    return model.suffix.lower()


def split_selector(model: PathLike) -> tuple[str, str | None]:
    """`script.py::HASH` as the path and the hash."""
    path, separator, selector = os.fspath(model).rpartition("::")
    return (path, selector) if separator and path.lower().endswith(SCRIPT) else (os.fspath(model), None)


def model_files(model: Path) -> list[Path]:
    """The model, then the files that hold its weights."""
    if model.is_dir():
        return sorted(path for path in model.rglob("*") if path.is_file())
    names = {model.with_suffix(".bin").name} if model.suffix.lower() == ".xml" else set()
    names.update(model.name + suffix for suffix in _SIDE_SUFFIXES.get(model.suffix.lower(), ()))
    if model.suffix.lower() == ".onnx" and model.stat().st_size:
        with open_binary(model) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for match in _ONNX_LOCATION.finditer(content):
                length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
                names.add(content[match.end() : match.end() + length].decode(errors="replace"))
    inside = [name for name in sorted(names) if "\0" not in name and ".." not in name and not Path(name).is_absolute()]
    return [model, *(model.parent / name for name in inside if (model.parent / name).is_file())]


def model_hash(model: Path) -> str:
    """The SHA-256 of the model's files; for a single file, what `sha256sum` prints."""
    return file_hash(*model_files(model))


def lineage_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.build.json")


def write_lineage(model: Path, digest: str, stages: Sequence[Mapping[str, Any]]) -> None:
    with replacing(lineage_path(model)) as scratch:
        scratch.write_text(json.dumps({"model_hash": digest, "stages": stages}, indent=2) + "\n", encoding="utf-8")


def read_lineage(model: Path, expected_hash: str) -> tuple[dict[str, Any], ...]:
    """The stages that built this very model; none if there is no record, or the model has changed since."""
    try:
        record = json.loads(lineage_path(model).read_bytes())
        return tuple(dict(stage) for stage in record["stages"]) if record["model_hash"] == expected_hash else ()
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return ()
