"""ONNX keeps scales on ops, not on tensors. This moves them to the integer tensors that they describe."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from xcheck.graphs.graph import Quantization, Tensor
from xcheck.graphs.kinds import kind_of
from xcheck.records.tensors import Array

_KEEP_THEIR_SCALE = ("reshape", "transpose", "pool", "pad", "resize", "slice", "split", "gather")


def find_quantization(
    nodes: Sequence[onnx.NodeProto], tensors: Mapping[str, Tensor], read: Callable[[str], Array]
) -> dict[str, Quantization]:
    """Where a tensor's writer and reader disagree, the writer's scale is given."""
    found: dict[str, Quantization] = {}
    for node in nodes:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        for name, scale, zero, axis in _described(node, attributes):
            if name in found or not all(tensors[part].stored for part in (scale, zero) if part):
                continue
            scales = read(scale).astype(np.float32).ravel()
            zeros = read(zero).ravel() if zero else np.zeros(1, tensors[name].dtype or "uint8")
            if not attributes.get("block_size"):
                found[name] = Quantization(zeros.dtype.name, scales, zeros.astype(np.float32), axis)
        keeps_scale = kind_of(node.op_type) in _KEEP_THEIR_SCALE and not node.op_type.startswith("QLinear")
        if keeps_scale and node.input[0] in found and found[node.input[0]].scale.size == 1:
            found[node.output[0]] = found[node.input[0]]
    return found


def _described(node: onnx.NodeProto, attributes: Mapping[str, int]) -> Iterator[tuple[str, str, str, int]]:
    """Each integer tensor of the node, with the names of its scale and zero point, and their axis."""
    inputs, op_type = [*node.input, "", ""], node.op_type
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        name = node.output[0] if op_type == "QuantizeLinear" else inputs[0]
        yield name, inputs[1], inputs[2], attributes.get("axis", 1)
    elif op_type == "QLinearConcat":
        yield node.output[0], inputs[0], inputs[1], 0
    elif op_type.startswith("QLinear") or op_type == "QGemm":
        operands = 2 if kind_of(op_type) in ("conv", "matmul", "add", "mul") else 1
        axis = 0 if op_type == "QLinearConv" or attributes.get("transB") else -1
        for first in range(0, 3 * operands, 3):
            yield inputs[first], inputs[first + 1], inputs[first + 2], axis
        last = 3 * operands + (op_type == "QGemm")
        if len(node.input) > last and inputs[last] and op_type != "QLinearWhere":
            yield node.output[0], inputs[last], inputs[last + 1], 0
