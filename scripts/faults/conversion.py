"""ONNX forms of the subjects that were published only as TFLite, and 8-bit forms of any ONNX model."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper
from onnxruntime import quantization

from scripts.faults.edits import feeds

_OPS = {code: name for name, code in vars(schema.BuiltinOperator).items()}
_CALIBRATION_FRAMES = 16
# Without it, the tiny scale of a dead channel makes its bias overflow int32, and the port is not sound.
_OPTIONS = {"MinimumRealRange": 1e-4}


def to_onnx(path):
    """A float TFLite model that is a chain of convolutions, a pool and dense layers. Its input stays NHWC."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    graph, chain = model.subgraphs[0], _Chain()
    shapes = [graph.tensors[ends[0]].shape.tolist() for ends in (graph.inputs, graph.outputs)]
    if len(shapes[0]) == 4:
        chain.add("Transpose", perm=[0, 3, 1, 2])
    for op in graph.operators:
        _convert(chain, model, op)
    ends = [[helper.make_tensor_value_info(name, 1, shape)] for name, shape in zip(("input", chain.last), shapes)]
    converted = helper.make_graph(chain.nodes, path.parent.name, *ends, chain.stored)
    return helper.make_model(converted, opset_imports=[helper.make_opsetid("", 13)], ir_version=9)


class _Chain:
    def __init__(self):
        self.nodes, self.stored, self.last = [], [], "input"

    def add(self, op_type, *weights, **attributes):
        name = f"{op_type.lower()}{len(self.nodes)}"
        stored = [numpy_helper.from_array(values, f"{name}_w{n}") for n, values in enumerate(weights)]
        self.nodes.append(helper.make_node(op_type, [self.last, *(t.name for t in stored)], [name], name, **attributes))
        self.stored, self.last = self.stored + stored, name


def _convert(chain, model, op):
    code, options = model.operatorCodes[op.opcodeIndex], op.builtinOptions
    name = _OPS[max(code.builtinCode, code.deprecatedBuiltinCode)]
    if name.endswith("CONV_2D"):
        weights, bias = (_stored(model, index) for index in op.inputs[1:])
        is_depthwise = name.startswith("DEPTHWISE")
        weights = weights.transpose((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
        padding = "SAME_UPPER" if options.padding == schema.Padding.SAME else "VALID"
        strides, group = [options.strideH, options.strideW], len(weights) if is_depthwise else 1
        chain.add("Conv", weights, bias, auto_pad=padding, strides=strides, group=group, kernel_shape=weights.shape[2:])
    elif name == "AVERAGE_POOL_2D":
        window = [options.filterHeight, options.filterWidth]
        chain.add("AveragePool", kernel_shape=window, strides=[options.strideH, options.strideW])
    elif name == "FULLY_CONNECTED":
        chain.add("Gemm", *(_stored(model, index) for index in op.inputs[1:]), transB=1)
    else:
        chain.add({"RESHAPE": "Flatten", "SOFTMAX": "Softmax"}[name])
    if activation := getattr(options, "fusedActivationFunction", 0):
        chain.add({schema.ActivationFunctionType.RELU: "Relu"}[activation])


def _stored(model, index):
    tensor = model.subgraphs[0].tensors[index]
    data = model.buffers[tensor.buffer].data
    if tensor.type == schema.TensorType.INT8:
        return (data.view(np.int8) * tensor.quantization.scale.item()).astype(np.float32).reshape(tensor.shape)
    return data.view(np.float32).reshape(tensor.shape)


def is_transformer(model):
    return sum(node.op_type == "Softmax" for node in model.graph.node) > 1


def quantized(model, frames, weights="QUInt8", per_channel=True, float_outputs=False):
    """By onnxruntime's quantizer; dynamically for a transformer. Only signed weights can saturate."""
    if model.opset_import[0].version < 13 and not is_transformer(model):
        model = onnx.version_converter.convert_version(model, 13)
    batches = iter(feeds(model, frames[:: max(1, len(frames) // _CALIBRATION_FRAMES)]))
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    options = {"weight_type": quantization.QuantType[weights], "per_channel": per_channel}
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # its advice to preprocess the model
        try:
            if is_transformer(model):
                quantization.quantize_dynamic(source, target, ["MatMul"], **options)
            else:
                options |= {"activation_type": quantization.QuantType.QUInt8, "extra_options": _OPTIONS}
                if float_outputs:
                    options["nodes_to_exclude"] = _last_layers(model)
                quantization.quantize_static(source, target, reader, **options)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)


def _last_layers(model):
    """The nodes from the outputs back to the nearest with weights."""
    names, needed = [], {tensor.name for tensor in model.graph.output}
    for node in reversed(model.graph.node):
        if needed & set(node.output):
            names.append(node.name)
            if node.op_type not in ("Conv", "Gemm"):
                needed |= set(node.input)
    return names
