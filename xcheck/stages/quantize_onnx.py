"""Quantizing with onnxruntime's quantizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx import version_converter
from onnxruntime import quantization

from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import as_list
from xcheck.records.tensors import Tensors
from xcheck.stages import onnx_files
from xcheck.stages.base import Facts, Options

_TYPES = {"int4": "QInt4", "int8": "QInt8", "uint8": "QUInt8", "int16": "QInt16", "uint16": "QUInt16"}
_METHODS = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}
_PER_CHANNEL_OPSET, _WIDE_TYPES_OPSET = 13, 21


class CalibrationFeeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, frames: Iterator[Tensors]) -> None:
        self._frames = frames

    def get_next(self) -> Tensors | None:
        return next(self._frames, None)


@dataclass(frozen=True)
class QuantizerJob:
    prepared: Path  # to read
    quantized: Path  # to write
    excluded: list[str]
    is_large: bool
    facts: Facts = field(default_factory=dict)  # of the result, once there is one


def quantize(source: Path, target: Path, options: Options, frames: Iterator[Tensors], scratch: Path) -> Facts:
    is_8_bit = options["weights"] == "int8" and options.get("activations") != "int16"
    with quantizing(onnx_files.load(source), source, target, as_list(options["exclude"]), is_8_bit, scratch) as job:
        settings = {
            "nodes_to_exclude": job.excluded,
            "per_channel": options["per-channel"],
            "reduce_range": options["reduce-range"] and is_8_bit,
            "weight_type": quantized_type(options["weights"]),
            "use_external_data_format": job.is_large,
        }
        if options["mode"] == "dynamic":
            quantization.quantize_dynamic(job.prepared, job.quantized, **settings)
        else:
            settings |= _static_settings(options)
            quantization.quantize_static(job.prepared, job.quantized, CalibrationFeeds(frames), **settings)
    return job.facts


@contextmanager
def quantizing(
    model: Any, source: Path, target: Path, exclude: Sequence[str], is_8_bit: bool, scratch: Path
) -> Iterator[QuantizerJob]:
    """Readies a float model for the quantizer that runs in the block, then checks and saves its result."""
    if _quantized_nodes(model):
        raise InputError(f"{source} is quantized already. Give this stage the float model.")
    original = _with_opset(model, _PER_CHANNEL_OPSET if is_8_bit else _WIDE_TYPES_OPSET)
    # Batch norms fold into their convolutions first, or each would be rounded on its own.
    model = onnx_files.optimized(original, "basic", scratch)
    _flatten_biases(model)
    excluded = onnx_files.named_nodes(model, exclude, original)
    job = QuantizerJob(scratch / "prepared.onnx", scratch / "quantized.onnx", excluded, onnx_files.is_large(model))
    onnx_files.save(model, job.prepared)
    yield job
    result = onnx_files.load(job.quantized)
    if not _quantized_nodes(result):
        raise InputError(f"Nothing in {source} was quantized. It needs float32 ops that --exclude does not name.")
    onnx_files.save(result, target)
    onnx_files.open_session(target)
    job.facts.update(opset=onnx_files.opset(result), nodes=len(result.graph.node))


def quantized_type(name: str) -> Any:
    return getattr(quantization.QuantType, _TYPES[name])


def method(name: str) -> Any:
    return getattr(quantization.CalibrationMethod, _METHODS[name])


def _static_settings(options: Options) -> dict[str, Any]:
    return {
        "quant_format": getattr(quantization.QuantFormat, "QDQ" if options["form"] == "qdq" else "QOperator"),
        "activation_type": quantized_type(options["activations"]),
        "calibrate_method": method(options["calibration"]),
    }


def _quantized_nodes(model: Any) -> int:
    return sum(
        node.op_type.endswith("uantizeLinear") or node.op_type.startswith("QLinear") for node in model.graph.node
    )


def _flatten_biases(model: Any) -> None:
    """The per-channel quantizer fails on a Gemm's bias of shape 1xN, which means the same as N."""
    uses = Counter(name for node in model.graph.node for name in node.input)
    biases = {name for node in model.graph.node if node.op_type == "Gemm" for name in node.input[2:] if uses[name] == 1}
    for tensor in model.graph.initializer:
        if tensor.name in biases and len(tensor.dims) == 2 and tensor.dims[0] == 1:
            del tensor.dims[0]
    described = [value for value in model.graph.value_info if value.name not in biases]
    del model.graph.value_info[:]
    model.graph.value_info.extend(described)


def _with_opset(model: Any, lowest: int) -> Any:
    if onnx_files.opset(model) >= lowest:
        return model
    onnx_files.freeze_weights(model)
    try:
        model = version_converter.convert_version(model, lowest)
    except Exception as error:
        raise ToolError(
            f"Quantizing needs opset {lowest}, and onnx cannot convert the model to it: {error}. Export it again."
        ) from None
    model.ir_version = max(model.ir_version, 7 if lowest == _PER_CHANNEL_OPSET else 10)
    return model
