"""The `fp16` stage."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.onnxruntime import ONNX
from xcheck.records.errors import InputError, some, warn
from xcheck.records.options import Option, as_list
from xcheck.stages import onnx_files
from xcheck.stages.base import Facts, Options, Stage

_LARGEST = float(np.finfo(np.float16).max)


class Fp16(Stage):
    """Convert an ONNX model's weights and arithmetic to float16."""

    formats = (".onnx",)
    requires = ONNX
    lossless = False
    example = "xcheck build model.onnx fp16 --exclude Softmax"
    options = (
        Option("keep-io", "Keep the inputs and outputs in float32.", bool, True),
        Option("exclude", "Op types or node names to leave in float32, separated by commas.", harmless=True),
    )

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = onnx_files.load(source)
        if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in model.graph.node):
            raise InputError(f"{source} is quantized already. Give fp16 the float32 model.")
        if _is_converted(model):
            raise InputError(f"{source} is in float16 already. Give fp16 the float32 model.")
        onnx_files.freeze_weights(model)
        excluded = onnx_files.named_nodes(model, as_list(options["exclude"]))
        too_large = _too_large(model)
        model = convert_float_to_float16(
            model,
            max_finite_val=_LARGEST,
            keep_io_types=options["keep-io"],
            node_block_list=excluded,
            disable_shape_infer=onnx_files.is_large(model),
        )
        OnnxModel(model).topological_sort()  # the converter appends its casts
        halved = _weights(model, "FLOAT16")
        if clipped := [name for name in halved if name in too_large]:
            warn(f"fp16 clipped the weights {some(clipped)} to {_LARGEST:g}. Keep their nodes in float32: --exclude.")
        onnx_files.save(model, target)
        onnx_files.open_session(target)
        return {"float16_weights": len(halved), "clipped_weights": clipped}


def _weights(model: Any, dtype: str) -> dict[str, Any]:
    """The stored tensors of that type. Some exporters keep them in Constant nodes."""
    from onnx import TensorProto

    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    tensors |= {node.output[0]: each.t for node in model.graph.node for each in node.attribute if each.HasField("t")}
    return {name: tensor for name, tensor in tensors.items() if tensor.data_type == getattr(TensorProto, dtype)}


def _is_converted(model: Any) -> bool:
    has_casts = any(node.name.startswith("graph_input_cast") for node in model.graph.node)  # the converter's own
    return has_casts or (bool(_weights(model, "FLOAT16")) and not _weights(model, "FLOAT"))


def _too_large(model: Any) -> set[str]:
    from onnx import numpy_helper

    sizes = ((name, np.abs(numpy_helper.to_array(tensor))) for name, tensor in _weights(model, "FLOAT").items())
    return {name for name, size in sizes if ((size > _LARGEST) & np.isfinite(size)).any()}
