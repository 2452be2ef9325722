"""`MODEL.json`: the inputs and outputs of a built model whose own format loses them, and what its runtime needs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xcheck.records.errors import InputError
from xcheck.records.plain import from_plain, to_plain
from xcheck.records.tensors import TensorSpec


@dataclass(frozen=True)
class ModelSignature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    extras: dict[str, Any] = field(default_factory=dict)


def signature_file(model: Path) -> Path:
    return Path(f"{model}.json")


def built_beside(model: Path, file: Path) -> Path:
    if not file.is_file():
        raise InputError(f"{model.name} needs {file.name} beside it, which `xcheck build` wrote. Copy it too.")
    return file


def read_signature(model: Path) -> ModelSignature:
    file = built_beside(model, signature_file(model))
    try:
        return from_plain(ModelSignature, json.loads(file.read_bytes()))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is not as `xcheck build` wrote it ({error}). Copy it again, or build again."
        ) from None


def write_signature(model: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], **extras: Any) -> None:
    signature = ModelSignature(tuple(inputs), tuple(outputs), extras)
    signature_file(model).write_text(json.dumps(to_plain(signature)), encoding="utf-8")
