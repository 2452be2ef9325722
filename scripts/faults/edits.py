"""Faults that live inside an ONNX model or its runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def feeds(model, frames, batch=1):
    """The model's inputs for each call. Pictures come as NHWC, and several inputs as the rows of a frame."""
    tensors, batches = model.graph.input, [frames[start : start + batch] for start in range(0, len(frames), batch)]
    if frames.dtype == np.int64:
        return [{tensor.name: rows for tensor, rows in zip(tensors, part.swapaxes(0, 1))} for part in batches]
    is_planar = [size.dim_value for size in tensors[0].type.tensor_type.shape.dim[1:]] != list(frames.shape[1:])
    return [{tensors[0].name: part.transpose(0, 3, 1, 2) if is_planar else part} for part in batches]


def open_session(model, level, **settings):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_directly(model, frames, level="ORT_ENABLE_ALL", batch=1, **settings):
    """Each output over all frames."""
    session = open_session(model, level, **settings)
    rows = [session.run(None, inputs) for inputs in feeds(model, frames, batch)]
    return {output.name: np.concatenate(values) for output, values in zip(session.get_outputs(), zip(*rows))}


def convolution(model, rng):
    """Any but the first; or a dense layer, in a model with few convolutions."""
    stored, nodes = {tensor.name for tensor in model.graph.initializer}, model.graph.node
    dense = [node for node in nodes if node.op_type == "Gemm" or (node.op_type == "MatMul" and node.input[1] in stored)]
    dense += [node for node in nodes if node.op_type == "Mul" and node.name.endswith("_quant_output_scale_mul")]
    found = max([node for node in nodes if node.op_type == "Conv"], dense, key=len)
    return found[rng.integers(1, len(found))]


def _change_stored(model, name, change):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))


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
    def noisy(weights):
        return weights + rng.normal(0, rng.uniform(0.3, 0.8) * weights.std(), weights.shape).astype(np.float32)

    model = onnx.load(path)
    _change_stored(model, convolution(model, rng).input[1], noisy)
    return model


def with_unlike_channels(path, rng):
    """The same function, with a few channels of one layer far larger, as a folded batch norm leaves them."""
    model = onnx.load(path)
    node = convolution(model, rng)
    shape = next(tensor.dims for tensor in model.graph.initializer if tensor.name == node.input[1])
    gains = np.ones(shape[-1 if node.op_type == "MatMul" else 0], np.float32)
    gains[rng.choice(len(gains), 2)] = rng.uniform(60, 200)
    for name in node.input[1:]:
        _change_stored(model, name, lambda w: w * gains if node.op_type == "MatMul" else (w.T * gains).T)
    return insert_after(model, node, ("Div", [gains[:, None, None] if node.op_type == "Conv" else gains], {}))


def with_dropout(path, rng):
    model = onnx.load(path)
    rate = np.float32(rng.uniform(0.1, 0.4))
    mask = [("RandomUniformLike", [], {}), ("Sub", [rate], {}), ("Ceil", [], {})]
    return insert_after(model, convolution(model, rng), *mask, ("Mul", ["x"], {}), ("Div", [1 - rate], {}))


def with_batch_statistics(path, rng):
    """A model of any batch size, in which one layer is drawn toward its mean over the batch."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in model.graph.node:
        if node.op_type == "Reshape":  # in these models, each one flattens
            node.CopyFrom(helper.make_node("Flatten", node.input[:1], node.output, node.name))
    has_axes_input = next(opset.version for opset in model.opset_import if not opset.domain) >= 18
    mean = ("ReduceMean", [np.int64([0])], {}) if has_axes_input else ("ReduceMean", [], {"axes": [0]})
    steps = [mean, ("Sub", ["x"], {}), ("Mul", [np.float32(rng.uniform(0.2, 0.6))], {}), ("Add", ["x"], {})]
    return insert_after(model, convolution(model, rng), *steps)


def with_flooring(path, rng, is_everywhere):
    """A quantized model whose layers floor, since half a step is taken off before they round."""
    model = onnx.load(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    steps = {node.input[0]: node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    kinds = ("Conv", "Gemm", "AveragePool", "GlobalAveragePool")
    nodes = [node for node in model.graph.node if node.op_type in kinds and node.output[0] in steps]
    for node in nodes if is_everywhere else [nodes[rng.integers(len(nodes))]]:
        half = numpy_helper.to_array(stored[steps[node.output[0]]]) / np.float32(2)
        insert_after(model, node, ("Sub", [half], {}))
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
