"""Writes the trained network as ONNX, in float and in QDQ int8."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from demo_model.network import INPUT, KERNEL_SIZE, LAYERS, OUTPUT, Floats, Layer, Tensors
from xcheck.samples import CLASSES, INPUT_SIZE

OPSET = 17
IR_VERSION = 9


def write_float(path: Path, parameters: Tensors) -> None:
    graph = helper.make_graph(
        nodes=[node for layer in LAYERS for node in _nodes(layer)],
        name="shapes",
        inputs=[helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["batch", 3, INPUT_SIZE, INPUT_SIZE])],
        outputs=[helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ["batch", len(CLASSES)])],
        initializer=[numpy_helper.from_array(_channels_first(values), name) for name, values in parameters.items()],
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION, producer_name="xcheck"
    )
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, path)


def write_int8(path: Path, float_path: Path, calibration_images: Floats) -> None:
    quantization.quantize_static(
        onnx.load(float_path),
        path,
        _OneBatch(_channels_first(calibration_images)),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        # Without VNNI, AVX2 adds pairs of products in 16 bits: 7-bit weights cannot overflow that.
        reduce_range=True,
    )


class _OneBatch:
    """A calibration data reader."""

    def __init__(self, images: Floats) -> None:
        self._feeds = iter([{INPUT: images}])

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


def _nodes(layer: Layer) -> list[onnx.NodeProto]:
    # The last tensor takes the layer's name, to match the output of TFLite's fused op.
    output = f"{layer.name}_before_relu" if layer.relu else layer.name
    with_parameters = [*layer.inputs, layer.weights, layer.bias]
    match layer.kind:
        case "conv":
            before, after = layer.padding
            nodes = [
                helper.make_node(
                    "Conv",
                    with_parameters,
                    [output],
                    layer.name,
                    kernel_shape=[KERNEL_SIZE] * 2,
                    strides=[layer.stride] * 2,
                    pads=[before, before, after, after],
                )
            ]
        case "add":
            nodes = [helper.make_node("Add", layer.inputs, [output], layer.name)]
        case "pool":
            unflattened = f"{layer.name}_before_flatten"
            nodes = [
                helper.make_node("GlobalAveragePool", layer.inputs, [unflattened], layer.name),
                helper.make_node("Flatten", [unflattened], [output], f"{layer.name}_flatten"),
            ]
        case "dense":
            nodes = [helper.make_node("Gemm", with_parameters, [output], "dense", transB=1)]
        case "softmax":
            nodes = [helper.make_node("Softmax", layer.inputs, [output], "softmax", axis=1)]
    if layer.relu:
        nodes.append(helper.make_node("Relu", [output], [layer.name], f"{layer.name}_relu"))
    return nodes


def _channels_first(values: Floats) -> Floats:
    return values.transpose(0, 3, 1, 2).copy() if values.ndim == 4 else values
