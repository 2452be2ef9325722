"""Stands in for a device that dumps its layers. None of this uses xcheck."""

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def tflite_layers(path, frames, *, dequantize=True):
    """Each op's output over all frames, which are real values."""
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    model = Interpreter(str(path), experimental_op_resolver_type=kernels, experimental_preserve_all_tensors=True)
    model.allocate_tensors()
    (entry,), tensors = model.get_input_details(), {tensor["index"]: tensor for tensor in model.get_tensor_details()}
    layers = {op["outputs"][0]: [] for op in model._get_ops_details()}
    for frame in frames:
        scale, zero_point = entry["quantization"]
        if scale:
            frame = np.clip(
                np.rint(frame / scale + zero_point), np.iinfo(entry["dtype"]).min, np.iinfo(entry["dtype"]).max
            )
        model.set_tensor(entry["index"], frame.astype(entry["dtype"]).reshape(entry["shape"]))
        model.invoke()
        for index, rows in layers.items():
            values, (scale, zero_point) = model.get_tensor(index)[0], tensors[index]["quantization"]
            rows.append(
                (values.astype(np.float32) - zero_point) * np.float32(scale) if scale and dequantize else values
            )
    return {tensors[index]["name"]: np.stack(rows) for index, rows in layers.items()}


def onnx_layers(path, frames):
    """Each op's output over all frames, which are NHWC."""
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [node.output[0] for node in model.graph.node if not stored.issuperset(node.input)]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    rows = [session.run(names, {session.get_inputs()[0].name: frame.transpose(2, 0, 1)[None]}) for frame in frames]
    return {name: np.concatenate(values) for name, values in zip(names, zip(*rows))}


def write_results(layers, folder):
    """`Result_N/<tensor>.raw`, which keeps neither shapes nor order."""
    for name, frames in layers.items():
        for number, values in enumerate(frames):
            (folder / f"Result_{number}").mkdir(parents=True, exist_ok=True)
            values.tofile(folder / f"Result_{number}" / f"{name}.raw")
    return folder
