"""Reading and writing ONNX models, for the stages that do."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xcheck.records.errors import InputError, did_you_mean

# Protobuf holds at most 2 GiB in one message.
_MOST_INLINE_BYTES = 1_900_000_000


def load(path: Path) -> Any:
    import onnx

    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}. Check that it is whole.") from None
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph. Check that it is a whole model.")
    return model


def is_large(model: Any) -> bool:
    return sum(tensor.ByteSize() for tensor in model.graph.initializer) > _MOST_INLINE_BYTES


def save(model: Any, path: Path) -> None:
    """As one file where that is possible. A side file gets a name that no other model's can have."""
    import onnx

    onnx.save(model, path, save_as_external_data=is_large(model), location=f"weights-{uuid.uuid4().hex[:12]}.data")


def opset(model: Any) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def freeze_weights(model: Any) -> None:
    """Old exporters list weights as inputs too, which keeps tools from treating them as constants."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)


def open_session(path: Path, level: str = "none", save_to: Path | None = None, large: bool = False) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    name = "ORT_DISABLE_ALL" if level == "none" else f"ORT_ENABLE_{level.upper()}"
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, name)
    settings.log_severity_level = 3
    if save_to:
        settings.optimized_model_filepath = str(save_to)
    if large:
        settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
    return onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])


def optimized(model: Any, level: str, scratch: Path) -> Any:
    """The model as onnxruntime rewrites it."""
    freeze_weights(model)
    before, after, large = scratch / "unoptimized.onnx", scratch / "optimized.onnx", is_large(model)
    save(model, before)
    open_session(before, level, after, large)
    result = load(after)
    # onnxruntime imports every domain that it knows, and other tools refuse the ones that they do not.
    if not any(attribute.HasField("g") for node in result.graph.node for attribute in node.attribute):
        used = {"", *(node.domain for node in result.graph.node)}
        imports = [entry for entry in result.opset_import if entry.domain in used]
        del result.opset_import[:]
        result.opset_import.extend(imports)
    return result


def named_nodes(model: Any, words: Sequence[str], original: Any = None) -> list[str]:
    """The nodes that `--exclude` means, by op type, name or output. A node without a name is given one.

    A node of the `original` model stands for the one that an optimizer has merged it into.
    """
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_node_{index}"
    makers = {output: node.name for node in model.graph.node for output in node.output}
    known = {word: node.name for node in model.graph.node for word in (*node.output, node.name)}
    successors: dict[str, str] = {}
    for node in reversed(original.graph.node if original else ()):
        if heir := makers.get(node.output[0]) or successors.get(node.output[0]):
            for word in filter(None, (node.output[0], node.name)):
                known.setdefault(word, heir)
            successors |= dict.fromkeys(node.input, heir)
    types = {node.op_type for node in model.graph.node}
    for word in words:
        if word not in known and word not in types:
            nearest = did_you_mean(word, [*known, *types])
            raise InputError(f"--exclude {word} is no op type or node of the model.{nearest}")
    named = {known.get(word) for word in words}
    return [node.name for node in model.graph.node if node.name in named or node.op_type in words]
