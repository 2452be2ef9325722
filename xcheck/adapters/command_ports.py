"""The tensors that a user's program reads and writes: from its model, or as the text of an option."""

from __future__ import annotations

import dataclasses
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.tflite_ports import TFLITE_SUFFIXES, read_ports
from xcheck.records.errors import InputError
from xcheck.records.tensors import TensorSpec, format_shape

Ports = tuple[TensorSpec, ...]
SYNTAX = "NAME=DTYPE,SHAPE[,SCALE,ZERO_POINT]"


def describes_itself(model: Path) -> bool:
    return model.suffix.lower() in (".onnx", *TFLITE_SUFFIXES)


def model_ports(model: Path) -> tuple[Ports, Ports]:
    return _onnx_ports(model) if model.suffix.lower() == ".onnx" else read_ports(model)


def split_words(text: str, option: str) -> list[str]:
    """As a shell would split them."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"Cannot read -o {option}={text!r}: {str(error).lower()}. Check its quotes.") from None


def parse_ports(text: str, option: str) -> Ports:
    specs = tuple(_parse_port(word, option) for word in split_words(text, option))
    if not specs or len({spec.name for spec in specs}) < len(specs):
        raise InputError(f"-o {option} must name each tensor once, as {SYNTAX}, with spaces between them.")
    return specs


def format_ports(specs: Sequence[TensorSpec]) -> str:
    """The text that `parse_ports` reads back."""
    words = []
    for spec in specs:
        quantization = "" if spec.scale is None else f",{spec.scale!r},{spec.zero_point}"
        words.append(f"{shlex.quote(spec.name)}={spec.dtype},{format_shape(spec.shape)}{quantization}")
    return " ".join(words)


def as_float32(specs: Ports) -> Ports:
    """Quantized and float tensors as real values. Plain integers, such as token ids, are floats only in files."""
    return tuple(
        dataclasses.replace(spec, dtype="float32", scale=None, zero_point=0)
        if spec.scale is not None or spec.dtype.startswith("float")
        else spec
        for spec in specs
    )


def _parse_port(word: str, option: str) -> TensorSpec:
    name, _, description = word.rpartition("=")
    try:
        dtype_name, sizes, *quantization = description.lower().split(",")
        dtype = np.dtype(dtype_name if dtype_name.isalnum() and dtype_name not in ("float", "int") else "void")
        shape = () if sizes == "scalar" else tuple(None if size == "?" else int(size) for size in sizes.split("x"))
        scale, zero_point = quantization or (None, 0)
        spec = TensorSpec(name, dtype.name, shape, None if scale is None else float(scale), int(zero_point))
        has_valid_scale = spec.scale is None or (dtype.kind in "iu" and 0 < spec.scale < math.inf)
        if name and dtype.kind in "biuf" and has_valid_scale and all(size is None or size > 0 for size in shape):
            return spec
    except (ValueError, TypeError, SyntaxError):
        pass
    raise InputError(
        f"Cannot read {word!r} in -o {option}. Write {SYNTAX}, such as image=float32,1x224x224x3 "
        "or scores=int8,1x10,0.00390625,-128."
    )


def _onnx_ports(model: Path) -> tuple[Ports, Ports]:
    import onnx

    graph = onnx.load(str(model), load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_onnx_spec(value) for value in graph.input if value.name not in weights)
    if not inputs or not graph.output:
        raise InputError(f"{model} declares no inputs or no outputs. Check that it is a whole ONNX model.")
    return inputs, tuple(_onnx_spec(value) for value in graph.output)


def _onnx_spec(value: Any) -> TensorSpec:
    import onnx

    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise InputError(f"The model's {value.name} is no tensor of real numbers. Export it with a plain tensor there.")
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return TensorSpec(value.name, dtype.name, shape if tensor.HasField("shape") else (None,))
