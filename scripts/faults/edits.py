"""Faults that live inside an ONNX model or its runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def feeds(model, frames):
    """The model's inputs for each frame. Pictures come as NHWC, and are transposed for a model that takes NCHW."""
    tensor = model.graph.input[0]
    is_planar = [size.dim_value for size in tensor.type.tensor_type.shape.dim[1:]] != list(frames.shape[1:])
    return [{tensor.name: (frame.transpose(2, 0, 1) if is_planar else frame)[None]} for frame in frames]


def run_directly(model, frames, level="ORT_ENABLE_ALL", **settings):
    """Each output over all frames."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    rows = [session.run(None, inputs) for inputs in feeds(model, frames)]
    return {output.name: np.concatenate(values) for output, values in zip(session.get_outputs(), zip(*rows))}


def convolution(model, rng):
    """Any but the first; or a dense layer, in a model without convolutions."""
    convolutions, dense = ([node for node in model.graph.node if node.op_type == kind] for kind in ("Conv", "Gemm"))
    return (found := convolutions or dense)[rng.integers(1, len(found))]


def insert_after(model, node, *steps):
    """Pass the node's output through more ops. A step is (type, other inputs, attributes); `x` is that output."""
    final, place = node.output[0], list(model.graph.node).index(node)
    node.output[0] = current = original = f"{final}_0"
    for number, (op_type, others, attributes) in enumerate(steps, 1):
        names = [original if isinstance(other, str) else f"{final}_{number}_{n}" for n, other in enumerate(others)]
        constants = [(name, other) for name, other in zip(names, others) if not isinstance(other, str)]
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants)
        output = final if number == len(steps) else f"{final}_{number}"
        model.graph.node.insert(place + number, helper.make_node(op_type, [current, *names], [output], **attributes))
        current = output
    return model


def with_wrong_weights(path, rng):
    model = onnx.load(path)
    name = convolution(model, rng).input[1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = numpy_helper.to_array(tensor)
    noise = rng.normal(0, rng.uniform(0.3, 0.8) * weights.std(), weights.shape).astype(np.float32)
    tensor.CopyFrom(numpy_helper.from_array(weights + noise, name))
    return model


def with_random_noise(path, rng):
    model = onnx.load(path)
    noise = ("RandomNormalLike", [], {"mean": 1.0, "scale": rng.uniform(0.1, 0.5)})
    return insert_after(model, convolution(model, rng), noise, ("Mul", ["x"], {}))


def with_large_activations(path, rng, frames):
    """A sound float32 model with one tensor that passes 65504 on some frames, and the same with it in float16."""
    probe, which = onnx.load(path), rng.integers(1 << 30)
    name = convolution(probe, np.random.default_rng(which)).output[0]
    probe.graph.output.append(helper.make_empty_tensor_value_info(name))
    peaks = run_directly(probe, frames)[name].reshape(len(frames), -1).max(axis=1)
    gain = np.float32(65504 / np.quantile(peaks, rng.uniform(0.2, 0.8)))
    casts = [("Cast", [], {"to": to}) for to in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)]
    for narrowing in ([], casts):
        model = onnx.load(path)
        steps = [("Mul", [gain], {}), *narrowing, ("Div", [gain], {})]
        yield insert_after(model, convolution(model, np.random.default_rng(which)), *steps)


def with_two_roundings(path, rng):
    """A coarse rounding, then a fine one. onnxruntime merges the two pairs into one, which is another function."""
    model, coarse = onnx.load(path), np.float32(rng.uniform(1, 2))
    pairs = [
        (op_type, [scale, np.uint8(128)], {})
        for scale in (coarse, coarse / 20)
        for op_type in ("QuantizeLinear", "DequantizeLinear")
    ]
    return insert_after(model, convolution(model, rng), *pairs)


def with_two_outputs(path):
    model = onnx.load(path)
    logits = next(node for node in model.graph.node if node.op_type == "Softmax").input[0]
    model.graph.node.append(helper.make_node("Identity", [logits], ["logits"]))
    model.graph.output.append(helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, None))
    return model


def cpu_saturates():
    """Whether 255 * 127 + 255 * 127 comes out below 64770."""
    make, kinds = onnx.helper, onnx.TensorProto
    weights = onnx.numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w")
    inputs = [make.make_tensor_value_info("x", kinds.UINT8, [1, 4, 4, 64])]
    outputs = [make.make_tensor_value_info("y", kinds.INT32, None)]
    graph = make.make_graph([make.make_node("MatMulInteger", ["x", "w"], ["y"])], "probe", inputs, outputs, [weights])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9)
    return run_directly(model, np.full((1, 4, 4, 64), 255, np.uint8))["y"].max() < 64 * 255 * 127
